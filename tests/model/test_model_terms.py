"""The pure rules for positions, mesh coordinates, module paths and the table of commands."""

import pytest

from distdebug.model import commands, meshes, module_paths, user_code
from distdebug.model.errors import UsageError
from distdebug.model.position import Position
from distdebug.model.sharding import Placement, Sharding

GRID = {rank: {"dp": [rank % 2, rank % 2 + 2], "tp": [rank & 2, rank | 1]} for rank in range(4)}


@pytest.mark.parametrize(
    ("position", "text"),
    [
        (
            Position("blocks.7.attn", "GPT", "forward", 3, 2),
            "blocks.7.attn, forward, step 3, call 2",
        ),
        (Position("", "GPT", "recompute", 0, 1, True), "GPT, recompute, step 0, call 1, eval mode"),
        (Position("head", "GPT", "forward"), "head, forward"),
        (Position(phase="backward", step=0, call=1), "backward, step 0, call 1"),
        (Position(step=4), "step 4"),
        (Position(step=0), ""),
    ],
)
def test_a_position_in_words(position, text):
    assert str(position) == text


@pytest.mark.parametrize(
    ("dimensions", "expected"),
    [
        (GRID[2], {"dp": 1, "tp": 0}),
        ({"pp": [2], **GRID[2], "world": [0, 1, 2, 3], "etp": [2, 3]}, {"dp": 1, "tp": 0}),
        ({"tp": [3, 2]}, {"tp": 1}),
        ({}, {}),
    ],
)
def test_coordinates_leave_out_what_tells_no_ranks_apart(dimensions, expected):
    assert meshes.coordinates(2, dimensions, 4) == expected


@pytest.mark.parametrize(
    ("text", "ranks"),
    [
        ("tp=0", {0, 2}),
        ("dp=1,tp=0-1", {2, 3}),
        ("dp=1 tp=1", {3}),
        ("tp = 1, dp = 0", {1}),
        ("tp=0,1,dp=0", {0, 1}),
        ("1-2", {1, 2}),
    ],
)
def test_ranks_are_chosen_by_coordinates(text, ranks):
    assert meshes.select(text, GRID) == ranks


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("pp=0", "there is no mesh dimension pp; the job has dp, tp"),
        ("tp=2", "there is no tp=2; tp is 0 to 1"),
        ("tp=1-0", "tp is 0 to 1"),
        ("tp=", "tp is 0 to 1"),
        ("=1", "the job has dp, tp"),
        ("0,tp=1", "the job has dp, tp"),
    ],
)
def test_a_bad_coordinate_gets_what_exists(text, message):
    with pytest.raises(UsageError, match=message):
        meshes.select(text, GRID)


@pytest.mark.parametrize(
    ("path", "pattern"),
    [
        (".layers.31.w2.weight", ".layers.*.w2.weight"),
        ("0.experts.7", "*.experts.*"),
        (".state['layers.3.wo.weight']['exp_avg']", ".state['layers.*.wo.weight']['exp_avg']"),
        ("[12].fc1", "[*].fc1"),
    ],
)
def test_repeated_layers_share_a_pattern(path, pattern):
    assert module_paths.folded(path) == pattern


@pytest.mark.parametrize(
    ("patterns", "fits"),
    [
        *(
            (p, True)
            for p in ("wo.weight", "*.wo.*", "layers.*.wo.weight", "wq.*,w[ko].weight", "*")
        ),
        *((p, False) for p in ("o.weight", "wo", "layers.1.*", "WO.weight")),
    ],
)
def test_a_pattern_fits_whole_parts_at_the_end(patterns, fits):
    assert module_paths.matches("layers.3.attn.wo.weight", patterns) == fits


def test_parts_of_known_sizes_lie_end_to_end_in_the_groups_order():
    sharding = Sharding((7, 2), (Placement(0),), (3,), (2, 0, 1), 0, sizes=(3, 0, 4))
    assert [sharding.region(rank)[0] for rank in (2, 0, 1)] == [((0, 3),), (), ((3, 7),)]


@pytest.mark.parametrize(
    ("file", "is_users"),
    [
        ("transformers/models/llama.py", True),
        ("megatron/core/mlp.py", True),
        ("six.py", True),
        ("megatron/training/loop.py", False),
        ("transformers_extra/a.py", False),
    ],
)
def test_a_debugged_package_is_the_users_code(monkeypatch, file, is_users):
    monkeypatch.setattr(user_code, "debugged_packages", {"transformers", "megatron.core", "six"})
    assert user_code.is_users(f"/env/lib/python3.12/site-packages/{file}") == is_users


@pytest.mark.parametrize(
    ("line", "parts"),
    [
        ("n ;; p x", ["n ", " p x"]),
        ("p ';;' ;; c", ["p ';;' ", " c"]),
        (r'p "\";;";;c', [r'p "\";;"', "c"]),
        ("p '''it's ;; one''';;c", ["p '''it's ;; one'''", "c"]),
        ("a = 1; b = 2", ["a = 1; b = 2"]),
        ("p 'open ;; c", ["p 'open ;; c"]),
        ("p x  # it's ;; a comment", ["p x  # it's ;; a comment"]),
    ],
)
def test_two_semicolons_split_only_outside_strings(line, parts):
    assert commands.split(line) == parts


@pytest.mark.parametrize(
    "line",
    [
        "args.lr",
        "args .lr",
        "a @ b",
        "a not in b",
        "j -1",
        "a [0]",
        "shard * 2",
        "shard = 1",
        "a , j",
    ],
)
def test_new_commands_hide_no_python(line):
    assert commands.parse(line) == (commands.STATEMENT, line)
    assert commands.parse_in_console(line) == (None, "")


@pytest.mark.parametrize("line", ["shard *.w dim=0", "compare (a, b)", "ranks tp=0", "break m[0]"])
def test_the_prompt_and_a_console_read_a_command_alike(line):
    name, argument = line.split(maxsplit=1)
    for command, given in (commands.parse(line), commands.parse_in_console(line)):
        assert (name in command.names.split(), given) == (True, argument)
