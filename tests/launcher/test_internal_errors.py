"""A bug of ours is called an internal error, is not blamed on the input, and ends no job."""

import sys

import pytest

from harness import Refused

WITH_BUGS = """
from distdebug.__main__ import main
from distdebug.launcher.jobs.run import Run
from distdebug.mux.target.inspection import Inspection

def bug_for_rank(*arguments):
    raise KeyError("planted")
def bug_for_editor(*arguments):
    raise ValueError("planted")
Run.handle_input, Inspection.modules = bug_for_rank, bug_for_editor
main()
"""


def test_bugs_in_the_handlers_of_both_protocols(plain, launch, connect, tmp_path):
    script = plain("""
        from distdebug.model.messages.from_rank import ReadInput
        from distdebug.rank.core import channel
        channel.ask(ReadInput())
        print("done")  # @last
    """)
    options = {"program": [sys.executable, "-c", WITH_BUGS], "env": {"DISTDEBUG_LOG": "log"}}
    job = launch("-n", 1, "--debug-rank", 0, "--port", 0, script, **options)
    job.has_fault_of_ours = True
    editor = connect(job.port).attach(script, "last")
    editor.stop(0)
    with pytest.raises(Refused, match=r"^distdebug: internal error;"):
        editor.request("modules")
    editor.resume()
    assert job.wait() == 0 and "done" in job.out
    for error in ["KeyError: 'planted'", "ValueError: planted"]:
        assert job.err.count(f"distdebug: internal error ({error}); the job goes on") == 1
    assert "malformed" not in job.err and "Traceback" not in job.err
    log = (tmp_path / "log").read_text()
    assert "in bug_for_rank" in log and "in bug_for_editor" in log
