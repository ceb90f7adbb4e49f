"""A real VS Code, on the files that `init` wrote."""

import shutil
import socket

import pytest

from harness import EXAMPLES, Script, wait_until
from harness.vscode import open_vscode

pytestmark = pytest.mark.full


@pytest.fixture
def project(tmp_path):
    for name in ("project", "state"):
        (tmp_path / name).mkdir()
    return tmp_path / "project"


def test_f5_step_restart_and_stop(project, start, tmp_path):
    script = Script(shutil.copy(EXAMPLES / "tensor_parallel.py", project / "train.py"))
    (project / "notes.txt").touch()
    assert start("init", "vscode", "-n", 4, cwd=project).wait() == 0
    with open_vscode(project, tmp_path / "state") as vscode:
        vscode.open("notes.txt")
        vscode.press("F5")
        assert "notes.txt is not a Python file" in vscode.page.inner_text(".monaco-dialog-box")
        vscode.screenshot(tmp_path / "dialog.png")
        vscode.press("Escape")

        vscode.open("train.py", script.line("break here"))
        vscode.press("F9")
        vscode.press("F5")
        vscode.make_room_for_call_stack()
        vscode.wait_for_row("debug-call-stack", r"^rank \d paused on breakpoint", 4)
        vscode.wait_for_row("debug-variables", "^up_shard")
        vscode.screenshot(tmp_path / "breakpoint.png")

        vscode.press("F10")
        vscode.wait_for_row("debug-call-stack", r"^rank \d paused on step", 4)
        wait_until(lambda: vscode.line == script.line("break here") + 1, "the next line")
        vscode.wait_for_row("debug-variables", "^up_shard")
        vscode.type_in_console("all: round(output.sum().item())")
        vscode.wait_for_row("repl", r"^ranks 0-3: -?\d+$")
        vscode.screenshot(tmp_path / "stepped.png")

        before = vscode.job_processes()
        assert len(before) == 6
        vscode.press("Control+Shift+F5")
        vscode.wait_for_row("debug-call-stack", r"^rank \d paused on breakpoint", 4)
        assert len(set(before) & set(vscode.job_processes())) == 1  # the launcher stays

        vscode.press("Shift+F5")
        wait_until(lambda: not vscode.job_processes(), "the job to end", 10)
        assert not vscode.page.query_selector(".monaco-dialog-box")


def test_across_ranks_and_compare_find_the_planted_bug(project, start, tmp_path):
    script = Script(shutil.copy(EXAMPLES / "unreduced_gradient.py", project / "train.py"))
    assert start("init", "vscode", "-n", 2, cwd=project).wait() == 0
    with open_vscode(project, tmp_path / "state") as vscode:
        vscode.open("train.py", script.line("break here"))
        vscode.press("F9")
        vscode.press("F5")
        vscode.make_room_for_call_stack()
        vscode.wait_for_row("debug-call-stack", r"^rank (\d) \(tp=\1\) paused on breakpoint", 2)
        vscode.wait_for_row("debug-variables", r"^tokens = float32\[4, 8\] cpu: min")
        vscode.click_row("debug-variables", "Locals")
        vscode.click_row("debug-variables", "Across ranks")
        vscode.wait_for_row("debug-variables", r"^model = differs in \.norm\.weight\.grad")
        vscode.wait_for_row("debug-variables", "^step = same")
        vscode.click_row("debug-variables", "tokens")
        vscode.wait_for_row("debug-variables", r"^rank \d = float32\[4, 8\]", 2)
        vscode.type_in_console("layout model.up.weight")
        vscode.wait_for_row("repl", r"dim 0 4:8 \| rank 1 \|")
        vscode.type_in_console("compare model")
        vscode.wait_for_row("repl", "^1 difference.* model.norm.weight.grad differs")
        vscode.screenshot(tmp_path / "across.png")
        vscode.press("Shift+F5")
        wait_until(lambda: not vscode.job_processes(), "the job to end", 10)


def test_the_attach_entry_and_ranks_that_part(project, start, gloo, tmp_path):
    script = gloo(
        """
        if rank == 0:  # @branch
            saved = True
        dist.barrier()
        time.sleep(3 if rank == 1 else 0)  # so that rank 0's stop is shown first
        print("done")  # @last
        """,
        name="project/train.py",
    )
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    assert start("init", "vscode", "--port", port, cwd=project).wait() == 0
    job = start("run", "-n", 3, "--debug-rank", "0-1", "--port", port, script)
    with open_vscode(project, tmp_path / "state") as vscode:
        vscode.open("train.py", script.line("branch"))
        vscode.press("F9")
        vscode.palette("debug distdebug: attach", "distdebug: attach")
        vscode.wait_for_row("debug-call-stack", r"^rank [01] paused on breakpoint", 2)
        vscode.wait_for_row("debug-call-stack", r"^rank 2 \(waiting in barrier, train.py:\d+\)")
        vscode.screenshot(tmp_path / "waiting.png")

        vscode.page.locator(".debug-call-stack .monaco-list-row", has_text="rank 1").click()
        vscode.page.locator(".debug-call-stack .monaco-list-row", has_text="<module>").nth(
            1
        ).click()
        vscode.wait_for_row("debug-variables", "^rank = 1")
        for line in range(script.line("last") - 2, script.line("last") + 1):
            vscode.press("F10")
            wait_until(lambda line=line: vscode.line == line, f"line {line}")
            vscode.wait_for_row("debug-variables", "^rank = 1")
        vscode.screenshot(tmp_path / "advanced.png")

        vscode.press("F5")
        assert job.wait() == 0
        assert job.out.count("done") == 3
