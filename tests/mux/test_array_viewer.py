"""PyCharm's View as Array, over DAP."""

import pytest

from distdebug.model.decoding import Malformed
from distdebug.model.viewing import ARRAY, Viewing
from distdebug.mux.console.array_viewer import array_viewing, table_viewing
from distdebug.mux.target.link import Refusal

from harness import Refused
from harness.data_viewer import array, table

A_SLICE = {"command": "x", "commandType": "SLICE"}


@pytest.mark.parametrize(
    ("arguments", "window"),
    [
        ({}, (0, 0, -1, -1, "")),
        ({"rowOffset": 1, "colOffset": 2, "rows": 3, "cols": 4, "format": "%"}, (1, 2, 3, 4, "")),
        ({"format": "%+08.3e"}, (0, 0, -1, -1, "%+08.3e")),
    ],
)
def test_the_window_of_an_array_request(arguments, window):
    assert array_viewing({"variableName": "x", **arguments}) == Viewing(ARRAY, "x", *window)


@pytest.mark.parametrize(
    ("arguments", "row", "rows", "pattern"),
    [
        ({}, 0, -1, ""),
        ({"parametersJson": '{"start": 2, "end": 5, "format": "null"}'}, 2, 3, ""),
        ({"parametersJson": {"start": 5, "end": 2, "format": "%d"}}, 5, 0, "%d"),
        ({"parametersJson": "", "start": 4, "format": "%s"}, 4, -1, "%s"),
    ],
)
def test_the_window_of_a_table_request(arguments, row, rows, pattern):
    expected = Viewing("SLICE", "x", row, rows=rows, format=pattern)
    assert table_viewing({**A_SLICE, **arguments}) == expected


@pytest.mark.parametrize(
    ("read", "arguments", "reason"),
    [
        (array_viewing, {"colOffset": -1}, "offsets cannot be negative"),
        (array_viewing, {"format": "%.999999999f"}, "precision of up to 99"),
        (array_viewing, {"format": "%d %d"}, "give one conversion"),
        (table_viewing, {"parametersJson": '{"format": "%*d"}'}, "give one conversion"),
        (table_viewing, {"parametersJson": '{"format": 3}'}, "format needs str"),
        (table_viewing, {"parametersJson": '{"start": "1"}'}, "must be row numbers"),
        (table_viewing, {"parametersJson": "[1]"}, "not a JSON object"),
        (table_viewing, {"parametersJson": "[" * 100_000}, "not a JSON object"),
        (table_viewing, {"commandType": "DF_DESCRIBE"}, "only the table commands DF_INFO, SLICE"),
    ],
)
def test_a_bad_request_is_refused_with_its_reason(read, arguments, reason):
    with pytest.raises((Malformed, Refusal), match=reason):
        read({"variableName": "x", **A_SLICE, **arguments})


@pytest.mark.full
def test_tensors_are_viewed_without_changing_or_blocking_the_job(distributed, backend, debug):
    script = distributed("""
        import torch.distributed._functional_collectives as functional
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed._tensor import DTensor, Shard
        mesh = init_device_mesh(torch.device(device).type, (2,))
        x = (torch.arange(12.0).reshape(3, 4) + 100 * rank).to(device)
        cube = DTensor.from_local(x.reshape(2, 2, 3), mesh, [Shard(0)], run_check=False)
        on_host = torch.tensor([rank, 5])
        plain, held = on_host.numpy(), [torch.nn.Parameter(x[:1, :2].bfloat16())]
        pass  # @look
        total = functional.all_reduce(x, "sum", mesh)
        if rank == 0:
            pass  # @ahead
        total = total[0, 1].item()
        pass  # @joined
        dist.all_reduce(x)
        print("sums", total, x[0, 1].item(), on_host[1].item())
    """)
    job, editor = debug(script, "look", ranks="all")
    editor.stops([0, 1])

    def values(rank, name):
        return [[float(cell) for cell in row] for row in array(editor, rank, name)[1]]

    def refusal(rank, name):
        with pytest.raises(Refused) as refused:
            array(editor, rank, name)
        return str(refused.value)

    def go_alone(rank):
        editor.forget_stops()
        editor.request("continue", threadId=editor.thread(rank), singleThread=True)

    shape = {"slice": "x", "rows": "3", "cols": "4", "format": ".5f", "type": "f"}
    assert array(editor, 1, "x", 0, 0, 0, 0) == ({**shape, "max": "111.0", "min": "100.0"}, [])
    assert array(editor, 1, "x", 1, 2, 30, 30, pattern="%d")[1] == [["106", "107"], ["110", "111"]]
    assert values(1, "x[RANK, :2]") == [[104], [105]]
    assert values(1, "plain") == [[1], [5]]
    assert table(editor, 0, "cube", "DF_INFO").split("__pydev_val__")[1] == "(2, 3)"
    page = table(editor, 0, "x", "SLICE_CSV", start=2, end=9, format="%.1f")
    assert page == repr("~0~1~2~3\n2~8.0~9.0~10.0~11.0")
    by_size = "{'data': plain, 'sort_keys': ([1], [False])}"
    assert table(editor, 0, by_size, "SLICE_CSV") == repr("~0\n1~5\n0~0")
    # The viewer asks for cells by the slice that it was given, which must not communicate.
    plane = array(editor, 1, "cube", 0, 0, 0, 0)[0]["slice"]
    assert values(1, plane) == values(1, "cube") == [[100, 101, 102], [103, 104, 105]]

    assert "on rank 0 without rank 1" in refusal(0, "cube.full_tensor()")
    assert refusal(0, "x.add_(1)") == "the viewer's expression may not change a tensor in place"
    assert refusal(0, "x = 1") == "'x = 1' is not a Python expression"
    assert refusal(0, "missing") == "NameError: name 'missing' is not defined"

    shown = editor.variables(1)
    weight = editor.children(shown["held"])["0"]
    local = editor.request(
        "evaluate", expression="cube.to_local()", frameId=editor.stack(1)[0]["id"]
    )
    for variable, size, dtype in [
        (shown["x"], "(3, 4)", "torch.float32"),
        (shown["cube"], "(4, 2, 3)", "torch.float32"),
        (shown["plain"], "(2,)", "int64"),
        (weight, "(1, 2)", "torch.bfloat16"),
        (local, "(2, 2, 3)", "torch.float32"),
    ]:
        assert variable["presentationHint"]["attributes"] == [f"shape: {size}", f"dtype: {dtype}"]
    assert "presentationHint" not in shown["held"]
    assert values(1, weight["evaluateName"]) == [[100, 101]]
    assert values(1, editor.children(local)["value"]["evaluateName"]) == values(1, plane)

    editor.set_breakpoints(script, "ahead", "joined")
    go_alone(0)
    editor.stop(0)
    assert "cannot be viewed: pending" in refusal(0, "total")
    editor.resume()
    editor.stops([0, 1])

    go_alone(1)
    editor.wait_for_name(r"rank 1 \(waiting in all_reduce.*")
    assert values(1, "on_host") == [[1], [5]]
    assert table(editor, 1, "plain", "SLICE_CSV") == repr("~0\n0~1\n1~5")
    assert "may not change a tensor" in refusal(1, "on_host.add_(1)")
    if backend.on_gpu:
        assert refusal(1, "x") == "float32[3, 4] cannot be viewed: pending (the GPU is busy)"
    editor.resume()
    assert job.wait() == 0
    assert job.out.count("sums 102.0 102.0 5") == 2
