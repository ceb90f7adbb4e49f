"""The variables of ranks that wait in a collective, where no debugger can stop them."""

import re
import subprocess

import pytest

HANG = """
def train(batches):
    seen = {"loss": torch.ones(3, device=device) * rank}
    dist.recv(torch.ones(1, device=device), 1 - rank)  # @wait
def main():
    size = 4 + rank
    train(list(range(size)))
main()
"""


def test_a_deadlock_is_read_from_the_prompt_and_restarted(distributed, backend, launch, start):
    job = launch("-n", 2, distributed(HANG))
    job.expect("To look inside")
    commands = ["p len(batches)", "locals", "whatis seen", "u", "p size", "d", "pp seen['loss']"]
    commands += ["seen['loss'].zero_()", "batches = []", "dist.barrier()", "p missing"]
    commands += ["p seen['loss'].sum().item()", "restart", "kill"]
    prompt = start("attach", stdin=subprocess.PIPE)
    prompt.process.stdin.write("\n".join([*commands, ""]).encode())
    prompt.process.stdin.close()
    assert prompt.wait() == 0
    answers = prompt.out.replace("  (waiting in recv)", "")
    answers = re.sub(backend.device(0), "cpu", re.sub(r", device='cuda:\d'", "", answers))
    assert answers.count("rank 0: 4\nrank 1: 5\n") == 2
    assert "batches = [0, 1, 2, 3]\nseen = {'loss': float32[3] cpu: [0.0, 0.0, 0.0]}" in answers
    assert "ranks 0-1: <class 'dict'>" in answers
    assert "rank 1: tensor([1., 1., 1.])" in answers
    assert answers.count("ranks 0-1: a rank that waits in a collective can be read") == 2
    assert "this would start barrier on rank 0" in answers
    assert "NameError: name 'missing'" in answers
    assert "rank 1: 3.0" in answers
    assert "ranks 0-1 stopped at train.py:1 in <module> (entry)" in answers


@pytest.mark.full
def test_a_rank_that_is_not_debugged_is_read_only_when_it_is_chosen(distributed, backend, debug):
    script = distributed("""
        x = torch.ones(2, device=device) * (rank + 1)
        on_host = torch.ones(2)
        dist.all_reduce(x)  # @reduce
        print("sum", x.tolist())
    """)
    job, editor = debug(script, "reduce")
    editor.stop(0)
    editor.wait_for_name(r"rank 1 \(waiting in all_reduce.*")
    assert "rank 1: not stopped (waiting in all_reduce" in editor.evaluate(0, "all: rank")
    content = r"pending \(the GPU is busy\)" if backend.on_gpu else r"\[2.0, 2.0\]"
    assert re.fullmatch(rf"float32\[2\] {backend.device(1)}: {content}", editor.values(1)["x"])
    assert editor.evaluate(1, "rank, RANK", "hover") == "(1, 1)"
    assert "but not changed" in editor.refusal(1, "on_host.add_(1)")
    editor.resume()
    assert job.wait() == 0
    assert job.out.count("sum [3.0, 3.0]") == 2
