"""Which files count as the user's, and that every report of a place follows that one rule."""

import os
import sys
import types

import pytest

from distdebug.model import user_code
from distdebug.rank.core import patching
from distdebug.rank.status import blocking
from distdebug.supervisor import faults

FROZEN = """
import dataclasses
@dataclasses.dataclass(frozen=True)
class Config:
    rate: float = 0.1
config = Config()
config.rate = 1.0  # @assign
"""


@pytest.mark.parametrize(
    ("file", "is_users"),
    [
        ("/home/me/project/train.py", True),
        ("train.py", True),
        ("/home/me/python3.11/train.py", True),
        ("<string>", False),
        ("<eval_with_key>.3", False),
        ("<frozen importlib._bootstrap>", False),
        (os.__file__, False),
        ("/opt/other/lib64/python3.13t/threading.py", False),
        ("/home/me/.venv/lib/python3.12/site-packages/torch/optim/sgd.py", False),
        ("/usr/lib/python3/dist-packages/numpy/lib/npyio.py", False),
    ],
)
def test_the_rule_also_holds_for_a_stack_from_faulthandler(file, is_users):
    assert user_code.is_users(file) == is_users
    (frame,) = faults.parse_stack(f'  File "{file}", line 4 in step')
    assert frame.library != is_users


def test_post_mortem_stops_at_the_line_that_called_generated_code(plain, launch, connect):
    script = plain(FROZEN)
    job = launch("-n", 1, "--post-mortem", "--port", 0, script)
    assert job.expect(r"raised FrozenInstanceError.* at (\S+)")[1] == script.place("assign")
    editor = connect(job.port).attach()
    editor.stop(0)
    assert (editor.line(0), editor.evaluate(0, "config.rate")) == (script.line("assign"), "0.1")
    editor.resume(0)
    assert job.wait() == 1


@pytest.mark.full
@pytest.mark.parametrize("module", ["distdebug", "without_takeover"])
def test_pycharm_stops_at_the_line_that_called_generated_code(plain, pycharm, module):
    script = plain(FROZEN)
    ide, job = pycharm(script, options=["-n", 1], module=module)
    assert ide.next_stop().stack[0] == ("train.py", script.line("assign"))
    ide.resume()
    assert job.wait() == 1


def test_status_names_the_line_that_called_generated_code(plain, launch, status, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    script = plain("""
        import dataclasses, functools
        @dataclasses.dataclass
        class Reader:
            file: object = dataclasses.field(default_factory=functools.partial(open, "pipe"))
        Reader().file.read()  # @make
    """)
    job = launch("-n", 1, script)
    found = status(lambda found: "__init__" in str(found["ranks"][0]["stack"][:1]))
    (rank,) = found["ranks"]
    assert (rank["file"], rank["line"]) == (str(script.path), script.line("make"))
    (tmp_path / "pipe").write_text("")
    assert job.wait() == 0


@pytest.mark.parametrize(("package", "is_torch"), [("torch", True), ("torchtitan", False)])
def test_a_sleep_in_a_package_beside_torch_is_no_wait_in_torch(monkeypatch, package, is_torch):
    monkeypatch.setattr(patching, "_torch", types.SimpleNamespace(__path__=["/site/torch"]))
    frame = eval(compile("sys._getframe()", f"/site/{package}/train.py", "eval"), {"sys": sys})
    assert blocking._could_be_waiting(frame) is is_torch
