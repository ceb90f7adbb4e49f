"""`Across ranks`, `compare`, `gather` and `layout`, on real shards."""

import pytest

from harness import EXAMPLES, Script
from harness.backends import FORK

ALL = [0, 1, 2, 3]


def test_the_scope_compares_content_and_needs_no_torch(plain, debug):
    script = plain("""
        import threading
        class Looks:
            def __init__(self, hidden):
                self.hidden = hidden
            def __repr__(self):
                return "alike"
        def main():
            step, nan, odd = 3, float("nan"), 7 if rank == 2 else 5
            alike, address, lock = Looks(rank == 1), Looks(0), threading.Lock()
            address.itself = address
            long = list(range(50_000)) + [rank == 3]
            compare = {"lr": [0.1, 0.2 if rank else 0.3]}
            if rank < 2:
                half = True
            print("torch" in sys.modules)  # @look
        main()
    """)
    job, editor = debug(script, "look", n=4, ranks="all")
    editor.stops(ALL)
    shown = editor.values(1, "Across ranks")
    assert shown["step"] == "same: 3"
    assert shown["nan"] == "same: nan"
    assert shown["odd"] == "differs on rank 2: rank 2 has 7; ranks 0-1,3 have 5"
    assert shown["alike"].startswith("differs in .hidden on rank 1")
    assert shown["address"] == "same"
    assert shown["lock"].startswith("not compared")
    assert shown["long"].startswith("differs on rank 3")
    assert shown["compare"].startswith("differs in ['lr'][1] on rank 0")
    assert "ranks 2-3 have no such value" in shown["half"]
    by_rank = editor.children(editor.variables(0, "Across ranks")["odd"])
    assert {name: row["value"] for name, row in by_rank.items()} == {
        f"rank {rank}": value for rank, value in enumerate("5575")
    }
    assert editor.evaluate(0, "compare odd > 0") == "same: True"
    assert editor.evaluate(0, "compare RANK // 2").startswith("differs between ranks 0-1 and")
    assert editor.evaluate(0, "compare['lr'][0]") == "0.1"  # the script's own variable
    assert "ranks 2-3: NameError" in editor.evaluate(0, "compare half")
    assert "SyntaxError" in editor.refusal(0, "compare odd +")
    assert editor.refusal(0, "gather") == "write an expression after `gather`"
    assert "layout needs a tensor" in editor.refusal(0, "layout odd")
    editor.resume()
    assert job.wait() == 0
    assert job.out.count("False") == 4


def test_the_scope_names_whom_it_covers_and_is_refreshed_for_a_late_rank(plain, debug, tmp_path):
    script = plain("""
        if rank:
            wait_for(f"go{rank}")
        x = 1
        print(x)  # @look
    """)
    job, editor = debug(script, "look", n=3, ranks="all")
    editor.stop(0)
    assert "no other rank is stopped" in editor.values(0, "Across ranks")["(nothing to compare)"]
    assert "no other rank is stopped" in editor.refusal(0, "compare x")
    (tmp_path / "go1").touch()
    assert editor.event("invalidated")["areas"] == ["variables"]
    assert editor.values(0, "Across ranks")["x"] == "same: 1 (among ranks 0-1)"
    assert "rank 2 is not stopped" in editor.evaluate(0, "compare x")
    editor.vanish()
    (tmp_path / "go2").touch()
    assert job.wait() == 0


@pytest.mark.parametrize("arguments", [[], ["--fixed"]])
@pytest.mark.full
def test_one_compare_finds_the_planted_bug_and_nothing_else(launch, connect, arguments):
    script = Script(EXAMPLES / "unreduced_gradient.py")
    job = launch("-n", 2, "--debug-rank", "all", "--port", 0, script, *arguments)
    editor = connect(job.port).attach(script, "break here")
    editor.stops([0, 1])
    lines = editor.evaluate(0, "compare model").splitlines()
    if arguments:
        assert lines == ["same on ranks 0-1: 2 equal, 6 sharded"]
    else:
        assert lines[0] == "1 difference on ranks 0-1:"
        assert lines[1].startswith("  model.norm.weight.grad differs between rank 0 and rank 1")
        assert lines[2:] == ["the others: 1 equal, 6 sharded"]
    editor.vanish()
    assert job.wait() == 0


@pytest.mark.full
def test_tensors_and_real_shards_on_a_two_by_two_mesh(distributed, backend, debug):
    script = distributed("""
        import itertools, types
        import distdebug
        from torch import nn
        from torch.distributed._composable.fsdp import fully_shard
        from torch.distributed._tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
        mesh = init_device_mesh(device.type, (2, 2), mesh_dim_names=("dp", "tp"))
        cube = init_device_mesh(device.type, (2, 1, 2))
        whole = torch.arange(30.0, device=device).reshape(5, 3, 2)
        cuts = [Replicate(), Shard(0), Shard(1), Shard(2)]
        shards = [distribute_tensor(whole, mesh, p) for p in itertools.product(cuts, cuts)]
        shards += [distribute_tensor(whole, cube, [Shard(1), Shard(0), Shard(1)])]
        shards += [distribute_tensor(whole, mesh["tp"], [Shard(0)])]
        layer = nn.Linear(2, 12, device=device)
        layer.weight.data = torch.arange(24.0, device=device).reshape(12, 2)
        layer.bias.data = torch.ones(12, device=device)
        fully_shard(parallelize_module(layer, mesh["tp"], ColwiseParallel()), mesh=mesh["dp"])
        def main():
            local = lambda values, *cuts: DTensor.from_local(values, mesh, cuts, run_check=False)
            large = torch.full((3, 400_000), float("nan"), device=device)
            large[0, 5], large[2, 399_999] = [0, 0.25, 0, 0][rank], [0, 0, 0, -0.5][rank]
            spread = torch.tensor([0.0, [0, 1, -2, 0.5][rank]], device=device)
            zeros = torch.tensor([-0.0 if rank else 0.0, float("nan") * (-1) ** rank]).to(device)
            shard = local(torch.full((2,), rank // 2 * 1.0).to(device), Shard(0), Replicate())
            odd = torch.tensor([0.0, 4.0 * (rank == 3)], device=device)
            broken = local(odd, Shard(0), Replicate())
            partial = local(torch.tensor(rank + 1.0, device=device), Partial(), Partial())
            huge = local(torch.ones(1, device=device).expand(1 << 24), Shard(0), Replicate())
            colossal = nn.Parameter(whole[:4].chunk(2)[rank % 2])
            groups = {rank: {0: mesh["tp"].get_group()}}
            colossal.dist_layout = types.SimpleNamespace(
                global_shape=(4, 3, 2),
                sharding_spec=types.SimpleNamespace(dim_partition_dict={0: [0]}),
                device_mesh=types.SimpleNamespace(
                    shape=(2,), logical_mesh_id=None, _process_group_dict=groups
                ),
            )
            if rank == 3:
                distdebug.layout(shards[6])
            pass  # @look
        main()
    """)
    job, editor = debug(script, "look", n=4, ranks="all", options=FORK)
    editor.stops(ALL)
    shown = editor.values(0, "Across ranks")
    assert shown["large"].startswith("differs on ranks 1,3: largest difference")
    # The scope's own search has a few seconds, which a loaded machine can use up.
    assert "largest difference 0.5 at [2, 399999]" in editor.evaluate(0, "compare large")
    assert shown["spread"] == (
        "differs on every rank: largest difference 3 at [1] (-2.0 on rank 2, 1.0 on rank 1)"
    )
    assert shown["zeros"].startswith("same")
    assert shown["shard"].startswith("sharded")
    assert shown["colossal"].startswith("sharded")
    assert shown["partial"].startswith("partial")
    assert shown["broken"].startswith(
        "differs between rank 2 and rank 3 (replicas, which must be equal): "
        "largest difference 4 at [3]"
    )

    def gathered(rank, expression):
        return editor.evaluate(rank, f"gather {expression}").partition("\n")[2]

    def printed(expression):
        return editor.evaluate(0, f"repr({expression}.cpu())").strip("'").replace("\\n", "\n")

    for number in range(18):
        assert gathered(number % 4, f"shards[{number}]") == printed("whole")
    assert gathered(1, "colossal") == printed("whole[:4]")
    if backend.torch_version >= (2, 5):  # torch 2.4 does not record the order
        assert "Strided" in editor.evaluate(0, "layer.weight")
        assert gathered(2, "layer.weight") == printed(
            "torch.arange(24.0, device=device).reshape(12, 2)"
        )
        assert "[3:6, 0:2]   shape [3, 2]  rank 2" in editor.evaluate(0, "layout layer.weight")
        assert editor.evaluate(0, "compare layer") == (
            "nothing compared on ranks 0-3: 2 sharded; no two ranks hold the same part"
        )
    assert editor.evaluate(0, "gather partial") == "float32[] cpu: 10.0"
    assert "warning: it differs between rank 2 and rank 3" in editor.evaluate(0, "gather broken")
    assert "128 MiB, and gather's limit is 64 MiB" in editor.refusal(0, "gather huge")
    assert "needs a DTensor" in editor.refusal(0, "gather large")
    assert "this rank's part" in editor.evaluate(0, "colossal.sum().item()")
    assert "[2:4, 0:3, 0:2]  shape [2, 3, 2]  rank 3" in editor.evaluate(2, "layout colossal")
    editor.resume()
    assert job.wait() == 0
    assert "[rank 3] [3:5, 2:3, 0:2]  shape [2, 1, 2]  rank 3  <- this is rank 3" in job.out
