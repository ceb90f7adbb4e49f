"""Ids for frames and variables: each names one thing, for as long as its stop lasts."""

import pytest

from distdebug.mux.stepping.effects import ThreadKey
from distdebug.mux.target.ids import IdTable, StaleId

MAIN, WORKER, PEER = ThreadKey.main(0), ThreadKey.main(0)._replace(id=7), ThreadKey.main(1)


@pytest.mark.parametrize(
    ("second", "is_same"),
    [((MAIN, 1), True), ((MAIN, 2), False), ((WORKER, 1), False), ((PEER, 1), False)],
)
def test_an_id_stands_for_one_value_of_one_thread(second, is_same):
    table = IdTable()
    numbers = table.issue(MAIN, 1), table.issue(*second)
    assert (numbers[0] == numbers[1]) == is_same
    assert [table.resolve(number) for number in numbers] == [(MAIN, 1), second]
    assert len(table) == (1 if is_same else 2)
    assert min(numbers) > 0  # to an editor, 0 means that there is nothing to expand


@pytest.mark.parametrize("moved", [MAIN, WORKER, PEER, ThreadKey.main(2)])
def test_only_the_ids_of_the_thread_that_moved_expire(moved):
    table = IdTable()
    issued = {table.issue(key, n): (key, n) for key in (MAIN, WORKER, PEER) for n in (1, 2)}
    table.expire(moved)
    for number, (key, value) in issued.items():
        if key == moved:
            with pytest.raises(StaleId):
                table.resolve(number)
        else:
            assert table.resolve(number) == (key, value)
    assert len(table) == sum(key != moved for key, _ in issued.values())


def test_an_id_is_not_used_again_at_the_next_stop_or_in_the_next_run():
    table, next_run = IdTable(), IdTable()
    old = table.issue(MAIN, 1)
    table.expire(MAIN)
    assert len({old, table.issue(MAIN, 1), next_run.issue(MAIN, 1)}) == 3
    for each in (table, next_run):
        with pytest.raises(StaleId):
            each.resolve(old)


@pytest.mark.parametrize("number", [0, -1, 10**30])
def test_an_id_that_was_never_issued_is_stale(number):
    table = IdTable()
    table.issue(MAIN, 1)
    with pytest.raises(StaleId):
        table.resolve(number)
