"""The rules that say what a rank waits for on a GPU, apart from torch."""

import math
import sys

import pytest

from distdebug.model import counters, last_calls
from distdebug.model.hang_evidence import TRANSFER, Record
from distdebug.model.snapshot import Frame
from distdebug.rank.c10d import last_calls as published
from distdebug.rank.core import frames
from distdebug.rank.cuda import host_waits, stream_order
from distdebug.rank.cuda.host_waits import Activity


def started(time, group, awaited=None, stream=0, peer=None, batch=None):
    """`awaited` is when the stream was made to wait for it. Its number is its time."""
    record = Record("call", group=group, number=time, started_ns=time, on_gpu=True)
    if peer is not None:
        record = record._replace(kind=TRANSFER, members=[peer])
    on = None if awaited is None else stream
    return stream_order.Operation(record, stream, on, awaited or math.inf, awaited is None, batch)


@pytest.mark.parametrize(
    ("operations", "waits"),
    [
        pytest.param([started(1, "a", 1), started(2, "b", 2)], [1], id="synchronous"),
        pytest.param([started(1, "a", 3), started(2, "b", 3)], [1, 2], id="overlapped"),
        pytest.param([started(1, "a", peer=1), started(2, "a", 2)], [2], id="recv posted early"),
        pytest.param([started(1, "a"), started(2, "a", 2)], [1], id="one group keeps its order"),
        pytest.param([started(1, "a", 1, stream=7), started(2, "b", 2)], [2], id="side stream"),
        pytest.param([started(1, "a", 3, peer=1), started(2, "a", 3, peer=1)], [1], id="one pair"),
        pytest.param([started(1, "a", 3, peer=1), started(2, "a", 3, peer=2)], [1, 2], id="pairs"),
        pytest.param([started(n, "a", 3, peer=1, batch=0) for n in (1, 2)], [1, 2], id="a batch"),
        pytest.param([started(1, "a"), started(2, "b")], [], id="nothing is awaited"),
    ],
)
def test_what_the_default_stream_waits_for_first(operations, waits):
    found = stream_order.foremost(stream_order.awaited_by(0, operations))
    assert [operation.record.number for operation in found] == waits


@pytest.mark.parametrize(
    ("counter", "issued", "is_final", "has_matched"),
    [
        ("0/gpu", {"0/gpu": 2}, False, True),
        ("0/gpu", {"0/gpu": 1, "0": 5}, False, False),
        ("0/gpu", {"0": 5}, False, None),
        ("0/gpu", {}, True, False),
        ("recv 1>0 0/gpu 0", {"lanes 0/gpu": 1, "send 1>0 0/gpu 0": 2}, False, True),
        ("recv 1>0 0/gpu 0", {"lanes 0/gpu": 1, "send 0>1 0/gpu 0": 2}, False, False),
        ("recv 1>0 0/gpu 0", {"lanes 0": 0}, False, None),
        ("destroy:0", {}, False, False),
    ],
)
def test_whether_a_peer_has_started_its_second(counter, issued, is_final, has_matched):
    assert counters.has_matched(counter, 2, issued, is_final) is has_matched


class Spy:
    """Notes what its caller seems to be doing, whatever is done with it."""

    def note(self, *_):
        self.seen = host_waits.activity(list(frames.outward(sys._getframe(1))))
        return True

    item = sleep = write = matmul = _cuda_synchronize = __bool__ = __getitem__ = note


@pytest.mark.parametrize(
    ("line", "activity"),
    [
        ("x.item()", Activity.WAITS_FOR_STREAM),
        ("print('loss', [x][0].item(), end='')", Activity.WAITS_FOR_STREAM),
        ("if x: pass", Activity.WAITS_FOR_STREAM),
        ("x._cuda_synchronize()", Activity.WAITS_FOR_DEVICE),
        ("x.sleep(float(1))", Activity.ELSEWHERE),
        ("x.write(\n'text',\n)", Activity.ELSEWHERE),
        ("(x\n.item())", Activity.WAITS_FOR_STREAM),
        ("x.matmul(x)", Activity.UNKNOWN),
        ("x[0]", Activity.UNKNOWN),
    ],
)
def test_what_a_thread_is_doing(line, activity):
    if "\n'text" in line and sys.version_info < (3, 11):
        pytest.skip("Python 3.10 has no columns for its instructions")
    spy = Spy()
    exec(compile(line, "/work/train.py", "exec"), {"x": spy})
    assert spy.seen is activity


def test_the_last_calls_are_read_back_whole():
    place = Frame("/work/naïve\udcff.py", 12, "step", False)
    reduce = Record("", group="0", members=list(range(256)), on_gpu=True)
    recv = Record("", TRANSFER, "0", [1], lane="recv 1>0 0/gpu 0", on_gpu=True)
    published.publish(reduce, 1, "all_gather_into_tensor", None, True)
    published.publish(recv, 7, "recv", place, False)
    published.publish(reduce, 2, "barrier", place, True)
    published.publish(reduce, 3, "asynchronous", place, False)
    (call,), issued = last_calls.decode(published._memory()[:])
    published.forget()
    assert (call.name, call.number, call.started_at, call.members[-1]) == ("barrier", 2, place, 255)
    assert issued == {"0/gpu": 3, "recv 1>0 0/gpu 0": 7}
    assert published.awaited() == []
