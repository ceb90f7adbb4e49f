"""PyCharm's View as Array, over DAP."""

import json
from urllib.parse import unquote
from xml.etree import ElementTree

import pytest

from harness.backends import ON_NCCL
from harness.editor import Refused


def array(editor, rank, name, *window, pattern="%"):
    """The `array` element's attributes, and the cells' text by row, as the IDE decodes them."""
    place = dict(zip(["rowOffset", "colOffset", "rows", "cols"], window, strict=False))
    frame = editor.stack(rank)[0]["id"]
    body = editor.request("getArray", frameId=frame, variableName=name, format=pattern, **place)
    root, rows = ElementTree.fromstring(body["result"]), []
    for element in root:
        if element.tag == "row":
            rows.append([])
        elif element.tag == "var":
            rows[-1].append(unquote(element.get("value")))
    return {key: unquote(value) for key, value in root[0].items()}, rows


def values(editor, rank, name):
    return [[float(cell) for cell in row] for row in array(editor, rank, name)[1]]


def table(editor, rank, name, kind, **parameters):
    arguments = {"command": name, "commandType": kind, "parametersJson": json.dumps(parameters)}
    return editor.request("getTable", frameId=editor.stack(rank)[0]["id"], **arguments)["result"]


def refusal(editor, rank, name):
    with pytest.raises(Refused) as refused:
        array(editor, rank, name)
    return str(refused.value)


def test_tensors_are_viewed_without_changing_or_blocking_the_job(distributed, backend, debug):
    script = distributed("""
        import torch.distributed._functional_collectives as functional
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.tensor import DTensor, Shard
        mesh = init_device_mesh(torch.device(device).type, (2,))
        x = (torch.arange(12.0).reshape(3, 4) + 100 * rank).to(device)
        cube = DTensor.from_local(x.reshape(2, 2, 3), mesh, [Shard(0)], run_check=False)
        model = torch.nn.Sequential(torch.nn.Linear(2, 1, bias=False)).to(device)
        model[0].weight.data.fill_(3)
        model[0].weight.grad = torch.full((1, 2), 7.0, device=device)
        held = {"a<b": [x.bfloat16()[0]]}
        long = torch.arange(400.0).reshape(200, 2)
        freed, meta = torch.ones(2, device=device), torch.ones(2, device="meta")
        freed.untyped_storage().resize_(0)
        pass  # @look
        total = functional.all_reduce(x, "sum", mesh)
        if rank == 0:
            pass  # @ahead
        print("sum", total[0, 1].item())
    """)
    job, editor = debug(script, "look", ranks="all")
    editor.stops([0, 1])
    heading, rows = array(editor, 1, "x", 0, 0, 0, 0)
    shape = {"slice": "x", "rows": "3", "cols": "4", "format": ".5f", "type": "f"}
    assert (heading, rows) == ({**shape, "max": "111.0", "min": "100.0"}, [])
    assert array(editor, 1, "x", 1, 2, 30, 30, pattern="%d")[1] == [["106", "107"], ["110", "111"]]
    assert values(editor, 1, "x[RANK, :2]") == [[104], [105]]
    assert table(editor, 0, "x", "DF_INFO").split("__pydev_val__")[1] == "(3, 4)"
    page = table(editor, 0, "x", "SLICE_CSV", start=2, end=9, format="%.1f")
    assert page == repr("~0~1~2~3\n2~8.0~9.0~10.0~11.0")

    # The viewer asks for cells by the slice that it was given, which must not communicate.
    plane = array(editor, 1, "cube", 0, 0, 0, 0)[0]["slice"]
    assert values(editor, 1, plane) == [[100, 101, 102], [103, 104, 105]]
    assert "on rank 0 without rank 1" in refusal(editor, 0, "cube.full_tensor()")
    assert refusal(editor, 0, "freed") == "float32[2] cannot be viewed: its storage is freed"
    assert refusal(editor, 0, "meta") == "float32[2] cannot be viewed: no data"
    assert "but not a dict" in refusal(editor, 0, "held")
    assert "NameError" in refusal(editor, 0, "missing")
    assert "the limit is 65,536" in refusal(editor, 0, "x[0, 0].expand(10**6, 10**6)")

    def child(*path):
        found = editor.variables(1)[path[0]]
        for name in path[1:]:
            found = editor.children(found)[name]
        return values(editor, 1, found["evaluateName"])

    weight = ("model", "_modules", "'0'", "weight")
    assert child("held", "'a<b'", "0") == [[100], [101], [102], [103]]
    assert child(*weight) == child(*weight, "data") == [[3, 3]]
    assert child(*weight, "grad") == [[7, 7]]
    assert child("cube", "data") == [[100, 101, 102], [103, 104, 105]]
    assert child("cube", "data", "[1]", "[0]") == [[106], [107], [108]]
    assert child("long", "data", "[100:200]", "[150]") == [[300], [301]]

    editor.set_breakpoints(script, "ahead")
    editor.forget_stops()
    editor.request("continue", threadId=editor.thread(0), singleThread=True)
    editor.stop(0)
    assert "cannot be viewed: pending" in refusal(editor, 0, "total")
    if backend.on_gpu:
        assert "pending" in refusal(editor, 0, "total + 1")
    editor.resume()
    assert job.wait() == 0
    assert job.out.count("sum 102.0") == 2


def test_a_rank_that_waits_in_a_collective_is_viewed(distributed, backend, debug):
    script = distributed("""
        x, on_host = torch.ones(2, device=device), torch.tensor([rank, 5])
        dist.all_reduce(x)  # @reduce
        print("sum", x.tolist())
    """)
    job, editor = debug(script, "reduce")
    editor.stop(0)
    editor.wait_for_name(r"rank 1 \(waiting in all_reduce.*")
    assert values(editor, 1, "on_host") == [[1], [5]]
    assert table(editor, 1, "on_host", "SLICE_CSV") == repr("~0\n0~1\n1~5")
    assert "but not changed" in refusal(editor, 1, "on_host.add_(1)")
    if backend.on_gpu:
        assert refusal(editor, 1, "x") == "float32[2] cannot be viewed: pending (the GPU is busy)"
    editor.resume()
    assert job.wait() == 0
    assert job.out.count("sum [2.0, 2.0]") == 2


@ON_NCCL
def test_viewing_launches_no_kernel_while_a_receive_is_posted(distributed, debug):
    script = distributed("""
        connect(pairs=[(1, 0)])
        flag, y = torch.zeros(1, device=device), torch.arange(6.0, device=device).reshape(2, 3)
        if rank == 0:
            work = dist.irecv(flag, 1)
        pass  # @look
        dist.send(flag, 0) if rank else work.wait()
        dist.destroy_process_group()
    """)
    job, editor = debug(script, "look", ranks="all", env={"STAND_IN_LAZY_LOADING": "1"})
    editor.stops([0, 1])
    heading, rows = array(editor, 0, "y", 0, 1, 2, 2, pattern="%d")
    assert (heading["min"], heading["max"], rows) == ("0.0", "5.0", [["1", "2"], ["4", "5"]])
    editor.resume()
    assert job.wait() == 0
