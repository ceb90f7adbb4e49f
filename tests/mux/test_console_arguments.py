"""What may follow the expression of `compare` and `gather`, and the argument of `shard`."""

import pytest

from distdebug.model.errors import UsageError
from distdebug.mux.client.breakpoint_text import merged
from distdebug.mux.console.arguments import Arguments, read, read_shard


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("x dim=-1", Arguments("x", -1)),
        ("x dim = 0 over tp", Arguments("x", 0, over="tp")),
        ("x over mesh['tp'] dim=1", Arguments("x", 1, over="mesh['tp']")),
        ("x sum over [0, 2]", Arguments("x", is_sum=True, over="[0, 2]")),
        ("x.sum(dim=0)", Arguments("x.sum(dim=0)")),
        ("a + sum", Arguments("a + sum")),
        ("sum sum", Arguments("sum", is_sum=True)),
        ("over over over", Arguments("over", over="over")),
        ("d['left over right'] over tp", Arguments("d['left over right']", over="tp")),
        ("x +", Arguments("x +")),
    ],
)
def test_options_are_told_from_the_expression(text, expected):
    assert read(text) == expected


def test_patterns_may_be_quoted_or_spaced():
    assert read_shard("'*.wq.*', w1.weight dim=0") == Arguments("*.wq.*,w1.weight", 0)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("w dim=last", "give a number"),
        ("w dim=", "give a number"),
        ("w dim=0 over", "after `over`"),
        ("dim=0", "write `shard PATTERN"),
        ("w sum", "write `shard PATTERN"),
        ("w" * 5000 + " dim=0", "up to 4096 characters"),
    ],
)
def test_a_bad_declaration_gets_one_line(text, message):
    with pytest.raises(UsageError, match=message):
        read_shard(text)


@pytest.mark.parametrize(
    ("conditions", "stops_at"), [(["n == 1  # one", "n == 2"], [1, 2]), (["n == 1", ""], [0, 1, 2])]
)
def test_breakpoints_on_one_line_stop_if_either_would(conditions, stops_at):
    either = merged([{"line": 3, "condition": text} for text in conditions])["condition"]
    assert [n for n in range(3) if eval(either or "True")] == stops_at
