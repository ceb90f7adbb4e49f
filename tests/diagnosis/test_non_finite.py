"""The ranks' traces of a NaN are joined across collectives."""

from distdebug.diagnosis.non_finite import explain
from distdebug.model.non_finite import (
    COMPUTED,
    INF,
    LOSS,
    NAN,
    RECEIVED,
    WEIGHTS,
    Finding,
    Origin,
    StopPoint,
    Transfer,
)


def made(kind, line, step=1):
    stop = StopPoint(step, "train.py", line, "div", 1)
    return Origin(kind, COMPUTED, "div", f"train.py:{line}", "", step, line, stop)


def received(kind, transfer):
    return made(kind, 90)._replace(how=RECEIVED, transfer=transfer)


def reduction(number=1, name="all_reduce", size=4):
    return Transfer("0", number, name, tuple(range(size)))


def report(trace, sent, has_checked=lambda rank, transfer: True):
    return explain({0: Finding(WEIGHTS, NAN, 1, trace)}, sent, has_checked)


def test_a_value_is_followed_through_several_collectives():
    first, second = reduction(1, "all_gather"), reduction(2, "DDP's all_reduce")
    sent = {
        first.key: {3: (made(INF, 7),)},
        second.key: dict.fromkeys((2, 3), (received(INF, first), made(NAN, 9))),
    }
    found = report((received(NAN, second),), sent)
    assert found.lines == [
        "rank 0's weights became NaN at step 1, through all_gather and then DDP's all_reduce, "
        "from rank 3",
        "  first Inf  rank 3     train.py:7  in div",
        "  first NaN  ranks 2-3  train.py:9  in div",
    ]
    assert found.culprits == [3] and found.stops == {3: made(INF, 7).stop}


def test_a_reduction_is_blamed_only_once_every_sender_is_known_to_be_clean():
    trace = (received(INF, reduction()),)
    assert "has overflowed" in report(trace, {}).lines[1]
    unsure = report(trace, {}, lambda rank, transfer: rank != 2)
    assert not unsure.is_complete and unsure.lines[1].endswith("what rank 2 sent is unknown")


def test_a_reduction_can_make_a_nan_of_two_infs():
    sent = {reduction().key: {1: (made(INF, 7),), 2: (made(INF, 8),)}}
    assert report((received(NAN, reduction()),), sent).lines[1:] == [
        "  first Inf  rank 1  train.py:7   in div",
        "  also Inf   rank 2  train.py:8   in div",
        "  first NaN  rank 0  train.py:90  in all_reduce",
    ]


def test_the_loss_comes_before_the_weights_and_an_older_origin_has_its_step():
    findings = {
        0: Finding(WEIGHTS, NAN, 5, (made(NAN, 7, step=2),)),
        1: Finding(LOSS, NAN, 5, (made(NAN, 7, step=2),)),
    }
    assert explain(findings, {}, lambda *_: True).lines == [
        "rank 1's loss became NaN at step 5",
        "  first NaN  ranks 0-1  train.py:7  in div, at step 2",
    ]


def test_a_way_through_thousands_of_collectives_gives_a_short_report():
    sent = {reduction(1).key: {5: (made(NAN, 7),)}}
    for number in range(2, 2000):
        earlier = (received(NAN, reduction(number - 1, size=8)),)
        sent[reduction(number).key] = dict.fromkeys(range(8), earlier)
    found = report((received(NAN, reduction(1999, size=8)),), sent)
    assert found.culprits == [5] and len(found.lines) == 2
