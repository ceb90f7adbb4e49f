"""What View as Array is told of each kind of array, and whether PyCharm's debugger agrees."""

import ast
import json
import subprocess
import sys
import warnings

import pytest
from hypothesis import given
from hypothesis import strategies as st

from distdebug.model.errors import UsageError
from distdebug.model.viewing import ARRAY, Viewing
from distdebug.rank.viewer import array_xml, cells, grids, table_text

from harness import DEADLINE, EDITOR_TOOLS
from harness.data_viewer import parse

NAMES = """
import numpy, torch
from math import inf, nan
x = torch.arange(12.0).reshape(3, 4) / 10
freed = torch.ones(2)
freed.untyped_storage().resize_(0)
"""


@pytest.fixture(scope="module")
def names():
    exec(NAMES, found := {})
    return found


@pytest.fixture
def view(names):
    def view(source, form=ARRAY, *window, sort_keys=None):
        with warnings.catch_warnings(record=True):  # torch has a few about rare kinds of tensor
            value = eval(source, names)
        grid, viewing = grids.grid_of(value), Viewing(form, source, *window)
        if form == ARRAY:
            return parse(array_xml.write(grid, viewing))
        return table_text.write(grid, viewing, sort_keys)

    return view


@pytest.mark.parametrize(
    ("source", "kind", "bounds", "rows"),
    [
        ("x[:2, 1:3].t()", "f", "0.1 0.6", "0.10000 0.50000/0.20000 0.60000"),
        ("torch.tensor(7)", "i", "7 7", "7"),
        ("torch.tensor([nan, -inf, 2, 1])", "f", "1.0 2.0", "nan/-inf/2.00000/1.00000"),
        ("numpy.array([nan, -inf, 2, 1])", "f", "1.0 2.0", "nan/-inf/2.00000/1.00000"),
        ("torch.tensor([nan])", "f", "0.0 0.0", "nan"),
        ("numpy.array([nan])", "f", "0.0 0.0", "nan"),
        ("torch.tensor([2**62 + 1])", "i", f"{2**62 + 1} {2**62 + 1}", f"{2**62 + 1}"),
        ("torch.tensor([True, False])", "b", "False True", "True/False"),
        ("torch.tensor([3 + 4j]).conj()", "c", "(5+0j) (5+0j)", "(3-4j)"),
        ("torch.tensor([1.5]).bfloat16().requires_grad_()", "f", "1.5 1.5", "1.50000"),
        ("torch.tensor([1.5]).to(torch.float8_e4m3fn)", "f", "1.5 1.5", "1.50000"),
        ("torch.eye(2, dtype=torch.uint8).to_sparse()", "u", "0 1", "1 0/0 1"),
        ("torch.quantize_per_tensor(x[0, :1] + 1, 0.5, 0, torch.qint8)", "f", "1.0 1.0", "1.00000"),
        ("numpy.ma.array([1, 2], mask=[0, 1])", "i", "1 2", "1/--"),
        ("numpy.array([None, {1}])", "O", "0 0", "None/{1}"),
        ("torch.ones(0, 2, 2)", "f", "0.0 0.0", ""),
    ],
)
def test_each_kind_of_array_has_its_cells_and_its_finite_range(view, source, kind, bounds, rows):
    heading, found = view(source)
    assert (heading["type"], f"{heading['min']} {heading['max']}") == (kind, bounds)
    assert "/".join(map(" ".join, found)) == rows


@pytest.mark.parametrize(
    ("source", "plane"),
    [
        ("x", "x"),
        ("x.view(3, 1, 2, 2)", "x.view(3, 1, 2, 2)[0][0]"),
        ("1 + x.view(2, 2, 3)", "(1 + x.view(2, 2, 3))[0]"),
    ],
)
def test_the_slice_that_an_answer_names_gives_the_same_answer(view, source, plane):
    assert view(source)[0]["slice"] == plane
    assert view(plane) == view(source)


def test_under_vmap_no_slice_is_named_since_it_would_index_past_the_batch(names):
    def look(row):
        assert grids.grid_of(row).plane_suffix == ""
        return row

    names["torch"].vmap(look)(names["x"].view(2, 2, 3))


@pytest.mark.parametrize(
    ("window", "rows"),
    [
        ((1, 3, 1, 1, "%s"), [["0.7"]]),
        ((2, 2, 10**30, -1, "%.1e"), [["1.0e+00", "1.1e+00"]]),
        ((0, 1, 2, 1, "%x"), [["0.1"], ["0.5"]]),
        ((10**30, 0, 5, 5), []),
        ((2, 9, 5, 5), [[]]),
    ],
)
def test_a_window_is_cut_to_the_array(view, window, rows):
    assert view("x", ARRAY, *window)[1] == rows


def test_a_window_of_a_huge_tensor_is_read_without_the_rest(view):
    heading, rows = view("x[0, 1].expand(10**6, 10**6)", ARRAY, 999_999, 999_999, 30, 30)
    assert (heading["rows"], heading["max"], rows) == ("1000000", "0.0", [["0.10000"]])


@given(st.floats(width=32), st.floats(width=16))
def test_a_float_has_as_few_digits_as_numpy_gives_it(names, single, half):
    for value, dtype in [(single, "float32"), (half, "float16")]:
        numpy_number = getattr(names["numpy"], dtype)
        ours, theirs = cells.text(value, dtype), str(numpy_number(value))
        assert str(numpy_number(ours)) == theirs
        # At a power of two, numpy finds a text that is one digit shorter than the rounded one.
        assert len(ours) <= len(str(float(theirs))) + 1


def test_text_in_cells_stays_text(view):
    text = '<a b="c">&amp; 1+1 %41~é\n\t\x01'
    source = f"numpy.array([{text!r}])"
    heading, rows = view(source)
    assert (heading["slice"], rows) == (source, [[text]])
    assert '<td>&lt;a b="c"&gt;&amp;amp; 1+1' in ast.literal_eval(view(source, "SLICE"))
    assert ast.literal_eval(view(source, "SLICE_CSV")) == '~0\n0~"' + text.replace('"', '""') + '"'
    assert view("numpy.array(['a' * 2000])")[1] == [["a" * 1000 + "..."]]


@pytest.mark.parametrize(
    ("sort_keys", "order"),
    [
        (([0], [False]), "3210"),
        (([1], [True]), "1302"),
        (([1], [False]), "2013"),
        (([1, 2], [True, False]), "3102"),
        (([1, 2], [False, True]), "2013"),
    ],
)
def test_sorted_rows_keep_their_numbers(view, sort_keys, order):
    source = "torch.tensor([[2, 0], [1, 5], [nan, 0], [1, 6]])"
    lines = ast.literal_eval(view(source, "SLICE_CSV")).splitlines()[1:]
    found = ast.literal_eval(view(source, "SLICE_CSV", 1, sort_keys=sort_keys)).splitlines()[1:]
    assert found == [lines[int(number)] for number in order[1:]]


@pytest.mark.parametrize(
    ("source", "form", "sort_keys", "reason"),
    [
        ("[1]", ARRAY, None, "tensors and numpy arrays, but not a list"),
        ("freed", ARRAY, None, r"float32\[2\] cannot be viewed: its storage is freed"),
        ("x.to('meta')", "DF_INFO", None, "cannot be viewed: no data"),
        ("torch.empty(257, 256)", ARRAY, None, "257 x 256 cells .* the limit is 65,536"),
        ("torch.empty(10**9, 0)", "SLICE", None, "the limit is 262,144"),
        ("torch.empty(0, 10**9)", "DF_INFO", None, "the limit is 262,144"),
        ("numpy.full(13_000, 'a' * 1000, object)", "SLICE_CSV", None, "over 12 MiB"),
        ("torch.empty(9**5, 9**5, layout=torch.sparse_coo)", ARRAY, None, "up to 16,777,216"),
        ("x", "SLICE", ([5], [True]), "columns from 0 to 4"),
        ("x", "SLICE", ([1], []), "a direction each"),
        ("x", "SLICE", 3, "sort_keys needs"),
    ],
)
def test_what_cannot_be_viewed_is_refused_with_its_reason(view, source, form, sort_keys, reason):
    with pytest.raises(UsageError, match=reason):
        view(source, form, sort_keys=sort_keys)


def test_too_many_rows_are_not_sorted(view):
    with pytest.raises(UsageError, match="up to 262,144 rows can be sorted"):
        view("torch.empty(2**18 + 1)", "SLICE", 0, 0, 10, sort_keys=([1], [True]))


# PyCharm's debugger writes tables through pandas if it can import it, and by its own code if not.
ASK_PYDEVD = """
import json, sys
sys.modules["pandas"] = None
from _pydevd_bundle.pydevd_tables import exec_table_command
from _pydevd_bundle.pydevd_vars import table_like_struct_to_xml
arrays, tables = json.load(sys.stdin)
json.dump([
    [table_like_struct_to_xml(eval(name), name, *window) for name, *window in arrays],
    [exec_table_command(*question, globals(), {})[1] for question in tables],
], sys.stdout)
"""


@pytest.mark.full
def test_pycharms_debugger_gives_the_same_answers(view):
    sources = ["x", "x[1]", "(x * 10).long()", "x > 0.5", "x.half()", "x.double().numpy()"]
    windows = [(0, 0, 0, 0, "%"), (0, 0, -1, -1, "%"), (1, 0, 2, 1, "%.2f"), (0, 0, 3, 1, "%s")]
    arrays = [(source, *window) for source in sources for window in windows]
    arrays += [("x", 1, 2, 30, 30, "%d"), ("x.view(2, 2, 3)", 0, 0, -1, -1, "%")]
    pages = [("DF_INFO", None, None, None), ("SLICE", 1, 3, "%.2f"), ("SLICE_CSV", 0, 2, "%.2f")]
    tables = [(source, *page) for source in sources for page in pages]
    answers = subprocess.run(
        [sys.executable, "-B", "-c", NAMES + ASK_PYDEVD],
        input=json.dumps([arrays, tables]),
        cwd=EDITOR_TOOLS / "pydevd",
        stdout=subprocess.PIPE,
        text=True,
        timeout=DEADLINE,
        check=True,
    )
    xmls, texts = json.loads(answers.stdout)
    for (source, *window, pattern), xml in zip(arrays, xmls, strict=True):
        assert view(source, ARRAY, *window, pattern.rstrip("%")) == parse(xml), (source, window)
    for (source, form, start, end, pattern), text in zip(tables, texts, strict=True):
        window = (start, 0, end - start, -1, pattern) if end else ()
        assert view(source, form, *window) == text, (source, form)
