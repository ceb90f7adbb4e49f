"""PyCharm's commands and our replies, as tables."""

import asyncio
import contextlib
import typing
from urllib.parse import unquote_plus
from xml.etree import ElementTree

import pytest
from hypothesis import given
from hypothesis import strategies as st

from distdebug.dap.channel import channel_pair
from distdebug.dap.framing import MAX_EDITOR_FRAME_BYTES, FramingError
from distdebug.frontends.pydevd import commands as c
from distdebug.frontends.pydevd import replies
from distdebug.frontends.pydevd.front_end import FrontEnd
from distdebug.model.decoding import Malformed

# In these payloads, | stands for a tab.
SOUND = [
    (101, "", c.Ignored()),
    (105, "3", c.Pause("3")),
    (106, "pid_1_id_2", c.Resume("pid_1_id_2")),
    (144, "1", c.Step("1", c.STEP_INTO_MY_CODE)),
    (110, "1|5|FRAME|0|a|'x@_@TAB_CHAR@_@'|0", c.GetVariables("1", 5, ("a", "'x\t'", "0"))),
    (110, "1|5|FRAME|0|100|a", c.GetVariables("1", 5, ("a",), skips=True)),
    (114, "1|5|FRAME|0", c.GetVariables("1", 5)),
    (114, "1|5|FRAME|2", c.GetVariables("1", 5, skips=True)),
    (111, "python-line|/a b|7|f|NONE|None|None", c.SetBreakpoint("/a b", 7, "NONE", None, None)),
    (
        111,
        "python-line|/a|7|None|ALL|(x and@_@NEW_LINE_CHAR@_@y)|x % 2",
        c.SetBreakpoint("/a", 7, "ALL", "(x and\ny)", "x % 2"),
    ),
    (111, "jupyter-line|cell|1|None|NONE|None|None", c.Ignored()),
    (112, "python-line|/a|7", c.RemoveBreakpoint("/a", 7)),
    (113, "1|5|FRAME|x|1", c.Evaluate("1", 5, "x", True, False, None)),
    (113, "1|5|FRAME|'|'|0|t_1", c.Evaluate("1", 5, "'\t'", False, False, "t_1")),
    (115, "1|5|FRAME|if x:@LINE@|1|1", c.Evaluate("1", 5, "if x:\n\t1", True, True, None)),
    (117, "1|5|FRAME|a.b[0]|1 + 1", c.SetValue("1", 5, "a.b[0]", "1 + 1")),
    (120, "1|5|FRAME|torch.", c.Complete("1", 5, "torch.")),
    (121, "1|5|FRAME|a@LINE@b", c.ConsoleInput("1", 5, "a\nb")),
    (122, "python-a.Bad|x|None|2|0|1", c.SetExceptionBreakpoint("a.Bad", "x", 2, False, True)),
    (122, "django-TemplateDoesNotExist", c.Ignored()),
    (123, "python-a.Bad", c.RemoveExceptionBreakpoint("a.Bad")),
    (127, "1|9|<module>", c.Jump("1", 9)),
    (128, "1|5|9|outer|1|9|9", c.StepIntoCall("1", 5, "outer", 1)),
    (143, "0|2|-1|-1|%.2f|1|5|FRAME|0|x[0]", c.GetArray("1", 5, "x[0]", 0, 2, -1, -1, "%.2f")),
    (146, "CMD_SHOW_RETURN_VALUES|1", c.ShowReturnValues(True)),
    (148, "1|5|len", c.Describe("1", 5, "len")),
    (160, "1|5|9|9", c.ListCalls("1", 5)),
    (211, "1|5|x|DF_INFO", c.GetTable("1", 5, "x", "DF_INFO", None, None, None)),
    (211, "1|5|x|SLICE|0|10|null", c.GetTable("1", 5, "x", "SLICE", 0, 10, "null")),
    (212, "", c.InterruptConsole()),
    (501, "0.1|UNIX", c.Version()),
]


def parse(number, payload):
    return c.parse(c.Line(number, 1, payload.replace("|", "\t")))


def lines_in(*chunks):
    decoder, found = c.Decoder(), []
    for chunk in chunks:
        decoder.feed(chunk)
        found += iter(decoder.next_line, None)
    return found


def as_pycharm_reads(payload):
    (line,) = replies.encode(114, 1, payload).decode().splitlines()
    return ElementTree.fromstring(unquote_plus(line.split("\t", 2)[2]))


@pytest.mark.parametrize(("number", "payload", "command"), SOUND)
def test_a_sound_command_is_parsed(number, payload, command):
    parsed = parse(number, payload)
    assert (type(parsed), parsed) == (type(command), command)


def test_each_kind_of_command_has_a_handler_and_a_row_above():
    async def handled():
        ours, theirs = await channel_pair()
        front_end = FrontEnd(theirs, print)
        front_end.close()
        ours.close()
        return set(front_end.handlers)

    kinds = set(typing.get_args(c.Command))
    assert asyncio.run(handled()) == kinds == {type(command) for *_, command in SOUND}


@pytest.mark.parametrize(
    ("number", "payload"),
    [
        (111, "python-line|/a|seven|f|NONE|None|None"),
        (111, "python-line|/a\0|7|f|NONE|None|None"),
        (113, "1|frame|FRAME|x|1"),
        (114, "1|" + "9" * 5000 + "|FRAME|0"),
        (114, "1|\N{ARABIC-INDIC DIGIT ONE}|FRAME|0"),
        (143, "0|0|1|1"),
        (108, "1|2"),
    ],
)
def test_a_malformed_command_is_named(number, payload):
    with pytest.raises(Malformed, match=f"command {number} is malformed"):
        parse(number, payload)


@given(st.sampled_from(SOUND), st.data())
def test_a_damaged_command_is_parsed_or_refused(row, data):
    number, payload, _ = row
    fields = payload.split("|")
    junk = st.sampled_from(["", "-1", "None", "|", "9" * 30, "\0"]) | st.text(max_size=5)
    at = data.draw(st.integers(0, len(fields)))
    fields[at : at + data.draw(st.integers(0, 2))] = data.draw(st.lists(junk, max_size=2))
    with contextlib.suppress(Malformed):
        command = parse(number, "|".join(fields))
        for name, kind in typing.get_type_hints(type(command)).items():
            expected = tuple if typing.get_origin(kind) is tuple else kind
            assert isinstance(getattr(command, name), expected), name


@given(st.lists(st.text().filter(lambda text: "\n" not in text), max_size=4), st.integers(1, 9))
def test_lines_are_whole_wherever_the_reads_end(payloads, size):
    data = "".join(f"113\t7\t{payload}\n" for payload in payloads).encode()
    chunks = [data[at : at + size] for at in range(0, len(data), size)]
    assert lines_in(*chunks) == [c.Line(113, 7, payload) for payload in payloads]


@given(st.lists(st.binary(max_size=6) | st.sampled_from([b"1\t2\t", b"\n", b"\t", b"\xff"])))
def test_any_bytes_give_lines_or_a_framing_error(chunks):
    with contextlib.suppress(FramingError):
        assert len(lines_in(*chunks)) == b"".join(chunks).count(b"\n")


@pytest.mark.parametrize(
    ("data", "reason"),
    [(b"113\n", "not pydevd's"), (b"x\t1\t\n", "not pydevd's"), (b"1\t1\t\xff\n", "not UTF-8")],
)
def test_a_line_that_is_no_command_ends_the_stream(data, reason):
    with pytest.raises(FramingError, match=reason):
        lines_in(data)


def test_an_oversized_line_is_refused_before_its_end():
    assert lines_in(b"1" * MAX_EDITOR_FRAME_BYTES) == []
    with pytest.raises(FramingError, match="over the limit"):
        lines_in(b"1" * MAX_EDITOR_FRAME_BYTES, b"1")


@given(st.text(), st.text())
def test_any_name_and_value_reach_pycharm_as_text(name, value):
    found = {"type": "str", "value": repr(value)}
    (shown,) = as_pycharm_reads(replies.document([replies.variable(name, found)]))
    assert unquote_plus(shown.get("name")) == name
    assert unquote_plus(shown.get("value")) == f"str: {value}"


@pytest.mark.parametrize("path", ["/a b/c+d/100%41.py", "/é/<\"x'>&.py"])
def test_a_frames_file_is_decoded_only_once(path):
    frame = {"id": 1, "name": "<module>", "line": 2, "source": {"path": path}}
    ((shown,),) = as_pycharm_reads(replies.stopped("1", 111, [frame], None).payload)
    assert (shown.get("file"), unquote_plus(shown.get("name"))) == (path, "<module>")


@pytest.mark.parametrize(
    ("kind", "dtype", "shown"),
    [("DTensor", "torch.float32", "Tensor"), ("ndarray", "int64", "ndarray")],
)
def test_a_tensor_has_the_type_for_which_pycharm_offers_its_viewer(kind, dtype, shown):
    hint = {"attributes": ["readOnly", "shape: (2, 3)", f"dtype: {dtype}"]}
    found = {"type": kind, "value": "", "presentationHint": hint}
    (var,) = as_pycharm_reads(replies.document([replies.variable("x", found)]))
    assert (var.get("type"), unquote_plus(var.get("shape"))) == (shown, "(2, 3)")
