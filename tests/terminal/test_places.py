"""`b` takes any path."""

import os
import subprocess

import pytest

from distdebug.model.printable import printable
from distdebug.terminal import places

FILES = ["a.py", "my dir/a b.py", "a,b.py", "5,a.py", "a:1, b.py", "it's.py", '"q".py', "é,训.py"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        *((f"{name}:3", (name, "3", "")) for name in FILES),
        *((f"{name}:M.f, x[1:2] in (1, 2)", (name, "M.f", "x[1:2] in (1, 2)")) for name in FILES),
        ('"my dir/a b.py":3', ("my dir/a b.py", "3", "")),
        ("'a,b.py:3', s == 'a,b'", ("a,b.py", "3", "s == 'a,b'")),
        (r"my\ dir/a\ b.py:3", ("my dir/a b.py", "3", "")),
        ("a.py: 3 , x", ("a.py", "3", "x")),
        ("3, d == {1: 2}", ("", "3", "d == {1: 2}")),
        ("f, lambda: x", ("", "f", "lambda: x")),
        ("3, x ==", ("", "3", "x ==")),
        ("no,such.py:3", ("no,such.py", "3", "")),
        ("a.py:", ("a.py", "", "")),
        (",", ("", "", "")),
    ],
)
def test_a_place_is_read(text, expected):
    assert places.read(text, FILES.__contains__) == expected


@pytest.mark.full
def test_every_command_works_in_files_with_odd_names(write, launch):
    names = ["-t.py", "a, b: 'c'/d\"é\" %20,1:2.py", "back\\slash &lt;#.py", "\udcff.py"]
    for name in names:
        write("x = 1\nx = 2\nx = 3\nx = 4\nx = 5\n", name=name)
    script = write(f"import runpy\nfor name in {names}: runpy.run_path(name)")
    commands = "".join(f"b {n}:2, x == 1\ntbreak {n}:4\nb {n}:5\ncl {n}:5\n" for n in names)
    commands += "c\nuntil 3\nl 3, 3\nc\n" * len(names)
    job = launch("-n", 1, "--terminal", script, stdin=subprocess.PIPE)
    with job.process.stdin as typed:
        typed.write(os.fsencode(commands))
    assert job.wait() == 0 and "***" not in job.out
    stops = [line.split(" in <module>")[0] for line in job.out.splitlines() if "stopped" in line]
    short_names = [printable(name.rpartition("/")[2]) for name in names]
    assert stops[1:] == [f"rank 0 stopped at {n}:{line}" for n in short_names for line in (2, 3, 4)]
    assert job.out.count("-> x = 3") == 2 * len(names)
