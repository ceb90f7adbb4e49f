"""Looking at tensors: what is shown, and that it neither waits nor changes the job."""

import re
import textwrap

import pytest

from harness import wait_until
from harness.spares import WITH_SPARES, wait_for_spares
from harness.versions import HAS_RECORDER, version_of

DTENSORS = """\
import dataclasses
from torch import nn
from torch.distributed._functional_collectives import all_reduce, reduce_scatter_tensor
from torch.distributed._tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
mesh = init_device_mesh(device.type, (dist.get_world_size(),))
"""


@pytest.fixture
def dtensors(distributed):

    return lambda text: distributed(DTENSORS + textwrap.dedent(text))


def finish(job, editor, script):
    editor.set_breakpoints(script)
    editor.resume()
    assert job.wait() == 0
    assert "distdebug: warning" not in job.err


def test_each_kind_of_tensor_reads_well_and_expands(gloo, debug):
    script = gloo("""
        def main():
            small, flags = torch.tensor([[1.5, 2], [3, 4]]), torch.tensor([True, False])
            sick = torch.tensor([float("nan")] * 2 + [float("-inf")] + [1.0, 3.0] * 9)
            weight = torch.nn.Parameter(torch.arange(600.0).reshape(200, 3))
            result = weight.sum()
            result.backward()
            freed = torch.ones(100)
            freed.untyped_storage().resize_(0)
            meta, sparse = torch.empty(3, 4, device="meta"), torch.eye(20).to_sparse()
            quantized = torch.quantize_per_tensor(torch.ones(20), 0.5, 0, torch.qint8)
            gigabyte = torch.empty(1 << 28)
            storage, endless = gigabyte.untyped_storage(), torch.ones(1).expand(1 << 20, 1 << 20)
            ragged = torch.nested.nested_tensor([torch.ones(2), torch.ones(3)])
            lazy, empty = torch.nn.LazyLinear(2).weight, torch.ones(0, 3)
            boxed = {"all": [freed, storage, gigabyte]}
            print(small)  # @look
        main()
    """)
    job, editor = debug(script, "look", n=1, env=WITH_SPARES)
    editor.stop(0)
    wait_for_spares(job, 1)
    shown = editor.values(0)
    assert shown["small"] == "float32[2, 2] cpu: [[1.5, 2.0], [3.0, 4.0]]"
    assert shown["flags"] == "bool[2] cpu: [True, False]"
    assert shown["sick"] == "float32[21] cpu: 2 NaN, 1 Inf, min 1.0, max 3.0, mean 2.0"
    assert shown["weight"] == (
        "Parameter float32[200, 3] cpu: min 0.0, max 599.0, mean 299.5, requires_grad"
    )
    assert shown["freed"] == "float32[100] cpu: its storage is freed"
    assert shown["meta"] == "float32[3, 4] meta: no data"
    assert "sparse_coo, 20 stored values, min 1.0" in shown["sparse"]
    assert shown["quantized"] == "qint8[20] cpu: quantized, min 1.0, max 1.0, mean 1.0"
    assert shown["gigabyte"] == "float32[268435456] cpu: expand for statistics"
    assert shown["endless"].endswith("expand for statistics")
    assert shown["storage"] == "UntypedStorage of 1073741824 bytes on cpu"
    assert "nested" in shown["ragged"]
    assert shown["empty"] == "float32[0, 3] cpu: empty"
    assert all(shown[name] in shown["boxed"] for name in ("freed", "storage", "gigabyte"))

    variables = editor.variables(0)
    weight = editor.children(variables["weight"])
    assert list(weight)[:3] == ["data", "grad", "layout"] and len(weight) < 15
    assert weight["grad"]["value"].endswith("min 1.0, max 1.0, mean 1.0")
    second_hundred = editor.children(editor.children(weight["data"])["[100:200]"])
    assert second_hundred["[101]"]["value"] == "[303.0, 304.0, 305.0]"
    assert editor.children(weight["statistics"])["NaN"]["value"] == "0"
    editor.expand_all(variables, 1)
    assert "freed" in editor.refusal(0, "freed.sum()")
    assert editor.evaluate(0, "repr(flags)") == "'tensor([ True, False])'"
    finish(job, editor, script)
    assert "tensor([[1.5000, 2.0000]," in job.out
    assert "grad attribute" not in job.err


@pytest.mark.full
def test_a_pending_result_is_not_waited_for_while_a_peer_is_behind(dtensors, backend, debug):
    script = dtensors("""
        @dataclasses.dataclass
        class Box:
            content: object
        class Eager:
            @property
            def total(self):
                return dist.all_reduce(torch.ones(1, device=device))
        def main():
            layer = nn.Linear(4, 2, bias=False, device=device)
            parallelize_module(layer, mesh, RowwiseParallel())
            nn.init.ones_(layer.weight)
            x, whole = torch.ones(1, 2, device=device), torch.arange(4.0, device=device)
            if rank == 1:
                pass  # @behind
            out, work = layer(x), dist.all_reduce(torch.ones(1, device=device), async_op=True)
            part = reduce_scatter_tensor(whole, "sum", 0, dist.group.WORLD)
            wrapped = DTensor.from_local(part, mesh, [Shard(0)], run_check=False)
            nested, eager = [{"box": Box(out)}], Eager()
            layer.kept = out
            if rank == 0:
                pass  # @ahead
            print(out.tolist(), part.tolist())  # @together
        main()
    """)
    job, editor = debug(script, "behind", "ahead", "together", ranks="all")
    editor.stops([0, 1])
    shown = editor.values(0)
    assert all("pending" in shown[name] for name in ("out", "part", "wrapped", "nested"))
    editor.expand_all(editor.variables(0), 3)
    assert "pending" in editor.evaluate(0, "out", "hover")
    assert "pending" in editor.evaluate(0, "f'{out}'")
    assert "pending" in editor.refusal(0, "out + 1")
    assert "pending" in editor.refusal(0, "work.wait()")
    assert "would pair with" in editor.evaluate(0, "all: dist.barrier()")
    assert editor.values(0, "Across ranks")["x"].startswith("same")

    editor.resume()
    editor.stops([0, 1])
    if backend.on_gpu or HAS_RECORDER:
        assert editor.evaluate(0, "out").endswith(": [[4.0, 4.0]], requires_grad")
        assert editor.evaluate(1, "part").endswith("[4.0, 6.0]")
    finish(job, editor, script)
    assert "[rank 0] [[4.0, 4.0]] [0.0, 2.0]" in job.out
    assert "[rank 1] [[4.0, 4.0]] [4.0, 6.0]" in job.out


@pytest.mark.full
def test_a_collective_starts_only_when_its_whole_group_does(backend, dtensors, debug):
    script = dtensors("""
        t = distribute_tensor(torch.arange(20.0, device=device).reshape(5, 4), mesh, [Shard(0)])
        pair, x = dist.new_group([0, 1]), torch.ones(1, device=device)
        dist.all_reduce(x)  # @look
        print("sum", x.item())  # @after
    """)
    condition = ("after", {"condition": "RANK == 1 and t.full_tensor().sum() < 0"})
    job, editor = debug(script, "look", condition, n=3, ranks="all")
    editor.stops([0, 1, 2])
    shows_hover_errors = version_of("debugpy") >= (1, 8, 23)
    for context in ("repl", "watch", *["hover"] * shows_hover_errors):
        refusal = editor.refusal(0, "t.full_tensor()", context)
        assert refusal.startswith("this would start all_gather_into_tensor on rank 0 without")
        assert "`all: t.full_tensor()`" in refusal
    indexing = ["t[0]"] * (backend.torch_version >= (2, 10))  # older torch cannot index a DTensor
    for code in ("y = 1; dist.barrier()", "dist.send(x, 0)", "dist.new_group()", *indexing):
        assert "this would start" in editor.refusal(1, code)

    assert editor.evaluate(0, "all: t.full_tensor().sum().item()") == "ranks 0-2: 190.0"
    assert editor.evaluate(0, "0,1: dist.barrier(pair)") == "ranks 0-1: None"
    assert "needs rank 2 too" in editor.evaluate(0, "0,1: dist.barrier()")
    assert "rank 0 did not start it" in editor.evaluate(0, "all: RANK and dist.barrier()")
    assert "on the shape" in editor.evaluate(
        0, "all: dist.all_reduce(torch.ones(RANK + 1, device=device))"
    )

    assert editor.evaluate(0, "t.sum().item()").startswith("28.0  (only this rank's part")
    assert "only this rank's partial term: 28.0" in editor.evaluate(0, "t.sum()")
    assert "this rank holds [4:5, 0:4]" in editor.evaluate(2, "t")
    assert "local part" in editor.evaluate(0, "t.to_local().max()")
    assert editor.evaluate(0, "x.sum().item()") == "1.0"

    editor.resume()
    editor.stop(1)
    editor.expect_console(r"expression at train.py:\d+ is refused: .* all_gather_into_tensor")
    finish(job, editor, script)
    assert job.out.count("sum 3.0") == 3


@pytest.mark.full
@pytest.mark.parametrize("backend", ["gloo"], indirect=True)  # NCCL's watchdog aborts the rank
def test_a_failed_collective_still_fails_the_program_after_a_look(dtensors, debug):
    script = dtensors("""
        import datetime
        group = dist.new_group(timeout=datetime.timedelta(seconds=3))
        while rank == 1:
            time.sleep(1)
        result = all_reduce(torch.ones(1), "sum", group)
        print("wrongly got", result.tolist())  # @look
    """)
    job, editor = debug(script, "look", options=["--keep-timeouts"])
    editor.stop(0)
    if HAS_RECORDER:
        wait_until(lambda: "not read" in editor.evaluate(0, "result"), "the collective to time out")
        assert "not read" in editor.evaluate(0, "result")
    editor.resume()
    assert job.wait() == 1
    assert "Timed out" in job.err and "wrongly got" not in job.out


@pytest.mark.full
def test_results_are_bit_for_bit_the_same_with_and_without_looking(dtensors, debug, run):
    script = dtensors("""
        import hashlib
        from torch.utils.flop_counter import FlopCounterMode
        def main():
            torch.manual_seed(0)
            model = nn.Sequential(nn.Linear(8, 8), nn.Dropout(), nn.Linear(8, 8), nn.LayerNorm(8))
            model.to(device)
            parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
            optimizer = torch.optim.Adam(model.parameters(), foreach=False)
            with FlopCounterMode(display=False) as counter:
                for step in range(2):
                    hidden = model[:3](torch.randn(4, 8, device=device) + rank)
                    loss = model[3](hidden).square().mean()  # @look
                    loss.backward()
                    optimizer.step()  # @again
            state = [getattr(p, "_local_tensor", p).tolist() for p in model.parameters()]
            seen = (state, torch.get_rng_state().tolist(), counter.get_total_flops())
            print(hashlib.sha256(repr(seen).encode()).hexdigest())
        main()
    """)
    job, editor = debug(script, "look", "again", ranks="all")
    for _ in range(4):
        editor.stops([0, 1])
        for rank in (0, 1):
            editor.expand_all(editor.variables(rank), 2)
        editor.expand_all(editor.variables(0, "Across ranks"), 2)
        for command in ("compare model", "compare optimizer", "gather model[0].weight"):
            assert editor.evaluate(0, command)
        assert "rank 1" in editor.evaluate(1, "distdebug.layout(model[2].weight)")
        assert "would start" in editor.refusal(1, "model[0].weight.full_tensor()")
        editor.resume()
    assert job.wait() == 0
    assert len(re.findall(r"\b[0-9a-f]{64}\b", job.out)) == 2
    assert sorted(job.out.splitlines()) == sorted(run("-n", 2, script).out.splitlines())


@pytest.mark.full
def test_ways_round_the_dispatcher_are_guarded_and_compiling_still_works(gloo, debug):
    script = gloo("""
        from torch.distributed.fsdp import FullyShardedDataParallel as FSDP, ShardingStrategy
        @torch.library.custom_op("test::total", mutates_args=())
        def total(x: torch.Tensor) -> torch.Tensor:
            dist.all_reduce(x := x.clone())
            return x
        graphs = []
        @torch.compile(backend=lambda graph, inputs: graphs.append(graph) or graph)
        def double(x):
            return x * 2
        def build(**options):
            torch.manual_seed(0)
            layers = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Linear(8, 1))
            return FSDP(layers, device_id=torch.device("cpu"), use_orig_params=True, **options)
        model, copied = build(), build(sharding_strategy=ShardingStrategy.NO_SHARD)
        x, freed = torch.ones(4), torch.ones(100_000)
        row = freed[5000:5010]
        freed.untyped_storage().resize_(0)
        before = model(x)
        before.sum().backward()
        next(copied.parameters()).data += rank
        if rank == 1:
            pass  # @behind
        future = dist.all_reduce(x.clone(), group=dist.group.WORLD, async_op=True).get_future()
        if rank == 0:
            pass  # @ahead
        future.wait()
        pass  # @together
        print(torch.equal(before, model(x)), total(x).tolist(), double(x).tolist(), len(graphs))
    """)
    points = ("behind", "ahead", "together")
    job, editor = debug(script, *points, ranks="all", options=["--keep-compile"])
    editor.stops([0, 1])
    assert "pending" in editor.refusal(0, "future.wait()")
    editor.resume()
    editor.stops([0, 1])
    assert "would start all_reduce" in editor.refusal(0, "total(x)")
    assert editor.evaluate(0, "all: total(x)[0].item()") == "ranks 0-1: 2.0"
    assert "would start FSDP's all_gather" in editor.refusal(0, "model(x)")
    assert "would start" in editor.refusal(0, "with FSDP.summon_full_params(model): pass")
    for read in ("row.numpy()", "row.tolist()"):
        assert "freed" in editor.refusal(0, read)
    assert editor.evaluate(0, "double(x)").endswith("[2.0, 2.0, 2.0, 2.0]")
    assert (
        editor.evaluate(0, "torch.cond(x[0] > 0, lambda: x + 1, lambda: x - 1, ())[0].item()")
        == "2.0"
    )
    assert editor.evaluate(0, "compare model").startswith(
        "nothing compared on ranks 0-1: 5 sharded"
    )
    assert editor.evaluate(0, "compare copied").startswith("1 difference on ranks 0-1")
    assert "training differs" in editor.evaluate(0, "compare torch.nn.ReLU().train(RANK == 0)")
    assert "bias: only on rank 0" in editor.evaluate(0, "compare torch.nn.Linear(0, 0, RANK == 0)")
    finish(job, editor, script)
    assert job.out.count("True [2.0, 2.0, 2.0, 2.0] [2.0, 2.0, 2.0, 2.0] 1") == 2
