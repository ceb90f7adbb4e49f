"""--record, `diff` of two recordings, and what becomes of a recording that cannot be used."""

import json
import re
import shutil
import sys
from pathlib import Path

import pytest

from distdebug.host.ports import reserve_store_port

from harness.backends import FORK

# Two recordings of format 1, which every later release must open. The second has a wrong scale.
STORED = Path(__file__).parents[1] / "promises" / "released" / "recordings"
TRAIN = """
    torch.manual_seed(0)
    class Odd(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x) * float(sys.argv[1])
    model = torch.nn.Sequential(torch.nn.Linear(300, 300))
    model.add_module("<img src=x onerror=alert(1)>\\x1b", Odd(300, 300))
    model = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    torch.manual_seed(rank)
    for step in range(4):
        model(torch.randn(64, 300)).square().mean().backward()
        optimizer.step()
    print("trained")
"""
ODD_NAME = "<img src=x onerror=alert(1)>\\x1b"


@pytest.fixture
def command(start):
    def command(*args, code):
        job = start(*args)
        assert job.wait() == code
        return job

    return command


@pytest.fixture
def stored(tmp_path):
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    return tmp_path / "b"


def test_recordings_of_format_1_still_open(stored, command):
    found = json.loads(command("diff", "a", "b", "--json", code=1).out)
    assert (found["first"]["phase"], found["first"]["module"]) == ("forward", "1")
    assert (found["compared"], found["unpaired"]) == (23, 0)


@pytest.mark.full
def test_later_steps_are_recorded_under_exec_and_as_sketches(gloo, run, command, tmp_path):
    script, late = gloo(TRAIN), ["--record-steps", "2-3"]
    assert run("-n", 2, *FORK, "--record", "a", *late, script, 1).out.count("trained") == 2
    launch = f"for r in 0 1; do RANK=$r LOCAL_RANK=$r {sys.executable} {script.path} 1 & done; wait"
    with reserve_store_port(None) as port:
        variables = ["WORLD_SIZE=2", "MASTER_ADDR=127.0.0.1", f"MASTER_PORT={port}"]
        options = ["--record", "b", *late, "--record-budget", "100K"]
        command("exec", *options, "--", "env", *variables, "sh", "-c", launch, code=0)
    same = command("diff", "a", "b", code=0).out
    assert "between b and a in 2 steps" in same and "compared as sketches" in same
    sizes = [sum(file.stat().st_size for file in (tmp_path / name).iterdir()) for name in "ab"]
    assert sizes[1] < sizes[0] / 5


@pytest.mark.full
def test_a_modules_name_stays_text_in_the_terminal_and_in_the_page(gloo, run, command, tmp_path):
    from playwright.sync_api import sync_playwright

    for folder, scale in (("a", 1), ("b", 1.001)):
        run("-n", 1, "--record", folder, gloo(TRAIN), scale)
    job = command("diff", "--html", "page.html", "a", "b", code=1)
    title = f"b first differs from a at step 0, in the forward pass of {ODD_NAME}"
    assert job.out.startswith(f"distdebug: {title}\n") and "\x1b" not in job.out
    compared = int(re.search(r"(\d+) tensors compared", job.out)[1])
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=["--host-resolver-rules=MAP * ~NOTFOUND"]
        )
        page, requests = browser.new_page(), []
        page.on("request", requests.append)
        page.goto((tmp_path / "page.html").as_uri())
        assert page.inner_text("h1") == title and not page.query_selector("img")
        assert page.locator("tbody tr").count() == page.locator("svg circle").count() == compared
        page.click("text=Go to the first difference")
        assert ODD_NAME in page.inner_text("tr.first:target") and len(requests) == 1
        browser.close()


def replace(file, old, new):
    assert old in file.read_bytes()
    file.write_bytes(file.read_bytes().replace(old, new, 1))


def flip_last_byte(file):
    file.write_bytes((content := file.read_bytes())[:-1] + bytes([content[-1] ^ 1]))


def shorten(file, count):
    file.write_bytes(file.read_bytes()[:-count])


INDEX, PART = "rank0.jsonl", "rank0.0.safetensors"


@pytest.mark.parametrize(
    ("harm", "code", "text"),
    [
        (lambda b: (b / INDEX).unlink(), 2, "b holds no recording"),
        (lambda b: (b / INDEX).write_text('{"a": 1}\n'), 2, "b holds no recording"),
        (lambda b: replace(b / INDEX, b'"version": 1', b'"version": 2'), 2, "upgrade distdebug"),
        (lambda b: shorten(b / INDEX, 5), 3, "is cut short (rank 0 has no end)"),
        (lambda b: replace(b / INDEX, b'size": 1', b'size": 2'), 3, "(rank 1 is missing)"),
        (lambda b: replace(b / INDEX, b'"step": 0', b'"step": ['), 3, "index is not JSON"),
        (lambda b: replace(b / INDEX, b'"step": 0', b'"step": "0"'), 3, "of the wrong form"),
        (lambda b: shorten(b / PART, 1), 3, "is cut short (rank 0 lacks a tensor's end)"),
        (lambda b: flip_last_byte(b / PART), 3, "has the wrong checksum"),
        (lambda b: (b / PART).write_bytes(b"\x80\x04junk"), 3, "is damaged"),
    ],
)
def test_a_recording_that_cannot_be_used_gets_one_line(stored, command, harm, code, text):
    harm(stored)
    job = command("diff", "a", "b", code=code)
    (line,) = (job.out + job.err).splitlines()
    assert text in line


@pytest.mark.parametrize(
    ("words", "text"),
    [
        ("run --record b train.py", "--record b holds a recording already"),
        ("run --record . train.py", "--record . holds other files"),
        ("run --record train.py train.py", "Not a directory"),
        ("run --record-steps 1-2 train.py", "--record-steps goes with --record"),
        ("run --record c --record-steps 3-1 train.py", "--record-steps 3-1 cannot work"),
        ("run --record c --record-budget lots train.py", "--record-budget lots cannot work"),
        ("diff --keep b train.py", "--keep b holds a recording already"),
        ("diff --html train.py a b", "--html train.py is another file of yours"),
        ("diff --html no/page.html a b", "cannot be made"),
        ("diff --ref-args ' train.py", "--ref-args cannot be split"),
        ("diff a b --steps 3", "--steps is for a script"),
        ("diff a", "name two recordings"),
        ("diff", "name a script or two recordings"),
    ],
)
def test_wrong_use_is_refused_and_nothing_is_overwritten(stored, write, command, words, text):
    script = write("print('ran')")
    job = command(*words.split(), code=2)
    assert text in job.err and job.err.count("\n") == 1 and not job.out
    assert script.path.read_text() == "print('ran')"
    assert (stored / INDEX).read_bytes() == (STORED / "b" / INDEX).read_bytes()


@pytest.mark.full
def test_a_full_disk_costs_the_recording_and_not_the_job(gloo, run, command):
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))"
    job = run("-n", 1, "--record", "a", gloo(f"\n    {limit}{TRAIN}"), 1)
    assert job.out == "[rank 0] trained\n"
    assert job.err.count("cannot write the recording") == 1 and "(File too large)" in job.err
    assert "is cut short" in command("diff", "a", "a", code=3).out


@pytest.mark.full
def test_a_parent_of_spawned_ranks_leaves_their_recording_alone(write, run, command):
    script = write("""
        import torch, torch.distributed as dist, torch.multiprocessing as mp
        def train(rank):
            dist.init_process_group("gloo", rank=rank, world_size=2)
            torch.nn.Linear(2, 2)(torch.ones(2))
            dist.barrier()
        if __name__ == "__main__":
            mp.spawn(train, nprocs=2)
    """)
    assert "warning" not in run("-n", 1, "--record", "a", script).err
    assert "4 tensors compared" in command("diff", "a", "a", code=0).out


@pytest.mark.full
def test_a_rerun_replaces_its_own_recording(gloo, run, typed, command):
    script = gloo(TRAIN + "    pass  # @end\n")
    commands = typed(f"b {script.line('end')}", "c", "restart", "c")
    job = run("-n", 1, "--terminal", "--record", "a", script, 1, stdin=commands)
    assert job.out.count("trained") == 2 and "cannot write" not in job.err
    assert "no difference between a and a in 2 steps" in command("diff", "a", "a", code=0).out
