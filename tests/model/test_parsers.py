"""Bytes and text from outside: frames, channel messages, rank sets, ranks' output."""

import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from distdebug.dap import framing
from distdebug.display.layouts import PlainLayout
from distdebug.model import wire
from distdebug.model.errors import UsageError
from distdebug.model.process_id import ProcessId
from distdebug.model.ranks import format_ranks, parse_ranks
from distdebug.mux.target import rank_names
from distdebug.rank.agent import slurm
from distdebug.supervisor.lines import MAX_LINE_CHARACTERS, LineAssembler

messages = st.lists(st.dictionaries(st.text(), st.text() | st.integers()), max_size=4)


def pieces(data, size):
    return [data[i : i + size] for i in range(0, len(data), size)]


@given(messages, st.integers(1, 50))
def test_frames_survive_any_chunking(sent, size):
    decoder, received = framing.Decoder(), []
    for piece in pieces(b"".join(map(framing.encode, sent)), size):
        decoder.feed(piece)
        received += iter(decoder.next_message, None)
    assert received == sent


@given(st.sampled_from([b"", b"Content-Length: ", b"Content-Length: 3\r\n\r\n"]), st.binary())
def test_garbage_is_a_framing_error_or_incomplete(start, garbage):
    decoder = framing.Decoder()
    decoder.feed(start + garbage)
    with contextlib.suppress(framing.FramingError):
        assert isinstance(decoder.next_message(), dict | None)


@pytest.mark.parametrize(
    "data", [b"G", b"Content-Length: 11\r\n\r\n", b"Content-Type: " + b"x" * 2000]
)
def test_refusal_needs_no_body(data):
    decoder = framing.Decoder(max_bytes=10)
    decoder.feed(data)
    with pytest.raises(framing.FramingError):
        decoder.next_message()


@given(st.lists(st.text(st.characters(codec=None))), st.integers(1, 50))
def test_channel_messages_survive_any_chunking(texts, size):
    decoder = wire.Decoder()
    data = b"".join(wire.encode("notice", text=[*text]) for text in texts)
    received = [message for piece in pieces(data, size) for message in decoder.feed(piece)]
    assert ["".join(message["text"]) for message in received] == texts


@given(st.sets(st.integers(0, 40), min_size=1))
def test_rank_sets_read_back(ranks):
    assert parse_ranks(format_ranks(ranks), 41) == ranks


@pytest.mark.parametrize("text", ["", "-1", "3-1", "1,,2", "1-2-3", "8", "0-99999999999", "²", "x"])
def test_bad_rank_sets(text):
    with pytest.raises(UsageError):
        parse_ranks(text, 8)


@given(
    st.binary().map(lambda data: data.replace(b"\r", b"").replace(b"\x1b[A", b"")),
    st.integers(1, 9),
)
def test_no_byte_of_output_is_lost(data, size):
    assembler = LineAssembler()
    lines = [line for piece in pieces(data + b"\n", size) for line in assembler.feed(piece)]
    assert "\n".join(lines).encode(errors="surrogateescape") == data


@pytest.mark.parametrize("size", [1, 100])
def test_bars_redraw_in_place(size):
    assembler = LineAssembler()
    data = b"\router 1\n\rinner 1\x1b[A\router 2\n\rinner 2\x1b[A"
    finished = [line for piece in pieces(data, size) for line in assembler.feed(piece)]
    assert (finished, assembler.unfinished) == (["outer 1"], ["outer 2", "inner 2"])


def test_an_endless_line_is_broken():
    assembler = LineAssembler()
    assert assembler.feed(b"x" * (MAX_LINE_CHARACTERS + 1)) == ["x" * (MAX_LINE_CHARACTERS + 1)]
    assert assembler.unfinished == []


def test_a_partial_line_that_another_rank_interrupts_is_repeated_whole():
    written = []
    layout = PlainLayout(lambda stream, text: written.append(text))
    first, second = map(ProcessId.of_rank, range(2))
    layout.show((first, 1), [], ["load"])
    layout.tick(patience=0)
    layout.show((second, 1), ["other"], [])
    layout.show((first, 1), ["loaded"], [])
    assert "".join(written) == "[rank 0] load\n[rank 1] other\n[rank 0] loaded\n"


@pytest.mark.parametrize(
    ("code", "names", "value"),
    [
        ("RANK == 2", {}, True),
        ("RANK", {"RANK": "mine"}, "mine"),
        ("'RANK'", {}, "RANK"),
        ("[RANK + i for i in (0, WORLD_SIZE)]", {}, [2, 6]),
        ("  LOCAL_RANK", {}, 2),
    ],
)
def test_rank_names(code, names, value):
    assert eval(rank_names.bind(code, rank_names.numbers(2, 2, 4)), names) == value


@pytest.mark.parametrize(
    ("nodes", "tasks", "node", "first", "here"),
    [
        ("gpu[07-09,12],big1", "2(x3),1,4", "3", "gpu07", "1"),
        ("a,b", "8(x2)", "1", "a", "8"),
        ("rack[1-2]n[03,05]", "3,2(x3)", "2", "rack1n03", "2"),
    ],
)
def test_slurms_variables_become_torchs(nodes, tasks, node, first, here):
    step = {"SLURM_PROCID": "6", "SLURM_STEP_ID": "0", "SLURM_JOB_ID": "81", "SLURM_NODEID": node}
    step |= {"SLURM_STEP_NODELIST": nodes, "SLURM_STEP_TASKS_PER_NODE": tasks}
    found = slurm.torch_variables(step)
    assert (found["RANK"], found["MASTER_ADDR"], found["LOCAL_WORLD_SIZE"]) == ("6", first, here)
    next_step = slurm.torch_variables({**step, "SLURM_STEP_ID": "1", "MASTER_ADDR": "mine"})
    assert next_step["MASTER_PORT"] != found["MASTER_PORT"] and "MASTER_ADDR" not in next_step
    assert slurm.torch_variables({**step, "RANK": "0"}) == {}


@given(st.text("0123456789-, al\u0663+_", max_size=12) | st.text(), st.integers(1, 256))
def test_any_text_is_a_set_of_this_jobs_ranks_or_is_refused(text, world_size):
    with contextlib.suppress(UsageError):
        assert frozenset() < parse_ranks(text, world_size) <= frozenset(range(world_size))


@given(
    st.lists(st.binary(max_size=8) | st.sampled_from([b"\n", b'{"kind":', b'"a"}', b"[" * 9999]))
)
def test_garbage_on_the_channel_is_a_wire_error_or_messages(pieces):
    decoder = wire.Decoder()
    with contextlib.suppress(wire.WireError):
        assert all(isinstance(m["kind"], str) for piece in pieces for m in decoder.feed(piece))
