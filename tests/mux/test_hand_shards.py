"""Meshes, hand-made shards and breakpoints on modules, in an editor's console."""

import pytest

from harness.backends import FORK

pytestmark = pytest.mark.full

BY_HAND = """
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
mesh = init_device_mesh(device.type, (2, 2), mesh_dim_names=("dp", "tp"))
tp_group = mesh["tp"].get_group()
def cut(whole, dim):
    return nn.Parameter(whole.tensor_split(2, dim)[rank % 2].clone().to(device))
class Layer(nn.Module):
    def __init__(self, whole):
        super().__init__()
        self.w1, self.w2 = nn.Linear(1, 1, False), nn.Linear(1, 1, False)
        self.norm = nn.LayerNorm(4)
        self.w1.weight, self.w2.weight = cut(whole, 0), cut(whole.T, 1)
    def forward(self, x):
        h = self.w1(x)  # @layer
        return x + 0 * self.w2(h)  # @second
torch.manual_seed(0)
wholes = torch.randn(3, 7, 4)  # 7 rows do not divide evenly
model = nn.Sequential(*map(Layer, wholes)).to(device)
optimizer = torch.optim.Adam(model.parameters(), lr=0)
part = torch.full((1, 2), float(rank), device=device)
scores = dict([("loss", float("nan")), ("accuracy", 0.5)][:: -1 if rank == 3 else 1])
for step in range(2):  # @built
    model(torch.ones(4, device=device)).sum().backward()
    optimizer.step()
pass  # @end
"""
ALL = [0, 1, 2, 3]


def test_a_model_that_is_cut_by_hand_on_a_mesh(distributed, backend, debug, status):
    script = distributed(BY_HAND)
    job, editor = debug(script, "built", n=4, ranks="all", options=FORK)
    editor.stops(ALL)
    ask, refusal = (lambda text: editor.evaluate(2, text)), (lambda text: editor.refusal(2, text))

    assert editor.names()[:4] == [f"rank {r} (dp={r // 2} tp={r % 2})" for r in ALL]
    assert status(bool)["ranks"][1]["coordinates"] == {"dp": 0, "tp": 1}
    group = editor.values(2)["tp_group"]
    assert group.startswith(f"ProcessGroup {backend.env['TEST_BACKEND']}, ranks 2-3, name '")
    assert group.endswith("mesh dimension tp") and ask("[tp_group]") == f"[{group}]"
    assert ask("mesh").endswith("ranks 0-3, this rank is at dp=1 tp=0")
    assert ask("tp=1: rank") == "rank 1: 1\nrank 3: 3"
    ask("ranks dp=1,tp=0-1")
    assert ask("rank") == "rank 2: 2\nrank 3: 3"
    ask("ranks focus")

    assert ask("gather part dim=-1 over tp").endswith("[[2.0, 2.0, 3.0, 3.0]]")
    assert ask("gather part sum").endswith("[[6.0, 6.0]]")
    assert ask("gather part dim=0 over mesh['dp']").endswith("[[0.0, 0.0], [2.0, 2.0]]")
    assert ask("_.sum().item()") == "4.0"
    ask("_ = 'own'")
    assert (ask("_"), ask("_gathered.sum().item()")) == ("'own'", "4.0")
    assert "the shape is [1, 2], which has dims 0, 1" in refusal("gather part dim=2")
    assert refusal("gather part dim=0 over pp") == (
        "there is no mesh dimension pp; the job has dp, tp, "
        "and this frame has the groups mesh, tp_group"
    )
    assert ask("compare rank % 2 over dp") == (
        "same within each group: ranks 0,2 have 0; ranks 1,3 have 1"
    )
    assert ask("compare rank % 2 over tp_group").startswith("differs between rank 0 and rank 1")
    assert "keys in another order" in (said := ask("compare scores")) and "1 NaN" in said

    advice = ask("compare model").splitlines()
    suggested = advice[-1].split("`")[1::2]
    assert len(advice) <= 5
    assert suggested == ["shard w1.weight dim=0 over tp", "shard w2.weight dim=1 over tp"]
    assert "there are *.w1.weight, *.w2.weight, *.norm.weight" in refusal("shard w3.* dim=0")
    assert ask(suggested[0]) == "3 tensors are cut along dim 0, over ranks 0-1, and over ranks 2-3"
    ask(suggested[1])
    assert ask("shard").splitlines() == suggested
    assert ask("compare model") == "same on ranks 0-3: 6 equal, 6 sharded"
    ask("gather model[1].w2.weight")
    assert ask("torch.equal(_gathered, wholes[1].T)") == "True"
    rows = [" ".join(row.split()) for row in editor.evaluate(3, "layout model").splitlines()]
    assert len(rows) == 13 and "2.norm.bias float32[4] plain" in rows
    assert rows[1] == (
        "0.w1.weight float32[7, 4] [Shard(0)] on mesh (tp=2), as declared "
        "this rank holds [4:7, 0:4]"
    )

    assert ask("break model[1]") == f"breakpoint 1 at {script.place('layer')}, in 1"
    ask("break model[2], step == 1")
    editor.set_breakpoints(script, "end")  # the editor's own list does not drop the console's
    for position in ("1, forward, step 0, call 1", "1, forward, step 1, call 1"):
        editor.resume(2)
        assert {stop["text"] for stop in editor.stops(ALL)} == {position}
    names = [frame["name"] for frame in editor.stack(0)]
    assert names == ["forward [1, forward, step 1, call 1]", "<module>"]
    assert ask("clear 1").startswith("deleted breakpoint 1")
    editor.resume(2)
    assert editor.stops(ALL)[0]["text"] == "2, forward, step 1, call 1"
    editor.resume(2)
    editor.stops(ALL)

    assert ask("compare optimizer").startswith("same, apart from these parts: 18 sharded")
    editor.evaluate(3, "optimizer.state[model[1].w1.weight]['exp_avg'].add_(1)")
    assert ask("compare optimizer").startswith(
        "differs in .state['1.w1.weight']['exp_avg'] between rank 1 and rank 3"
    )
    ask("all: model[0].w1.weight = nn.Parameter(wholes[0][:3].to(device))")
    assert "model.0.w1.weight has bit-identical shards on ranks 0-3" in ask("compare model")
    ask("shard clear")
    assert "records no sharding" in ask("layout model[1].w1.weight")
    editor.resume(2)
    assert job.wait() == 0
    assert "warning" not in job.err
