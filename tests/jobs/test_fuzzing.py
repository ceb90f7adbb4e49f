"""A running job is sent seeded nonsense, by an editor and by a rank."""

import os
import random

from harness import Refused

ROUNDS = int(os.environ.get("FUZZ_EXAMPLES", 400))
COMMANDS = """attach completions configurationDone continue distdebugSettings evaluate exceptionInfo
goto gotoTargets initialize modules next nonsense pause scopes setBreakpoints
setExceptionBreakpoints setExpression setFunctionBreakpoints setVariable source stackTrace stepIn
stepInTargets stepOut threads variables"""
NAMES = """breakpoints condition context count expression filters format frameId justMyCode
levels line lines logMessage name path singleThread source sourceReference start startFrame
targetId text threadId value variablesReference"""
ATOMS = [
    None,
    True,
    0,
    1,
    2,
    3,
    -1,
    10**30,
    1.5,
    "",
    "x",
    "all: 1",
    "0-9: ",
    "repl",
    "\ud800",
    "\0",
]


def value(chance, depth=0):
    kind = chance.random()
    if kind < 0.7 or depth > 2:
        return chance.choice(ATOMS)
    if kind < 0.85:
        return [value(chance, depth + 1) for _ in range(chance.randrange(3))]
    return fields(chance, depth + 1)


def fields(chance, depth=0):
    return {name: value(chance, depth) for name in chance.sample(NAMES.split(), 14 >> depth)}


def test_every_request_is_answered_once_and_the_job_is_unharmed(plain, debug, tmp_path):
    script = plain("x = [1]\nwait_for('go')  # @wait\nprint('done')")
    job, editor = debug(script, "wait", ranks="all")
    editor.stops(range(2))
    editor.is_strict = False  # debugpy echoes what it is given
    chance, refused = random.Random(1), 0
    sent = [editor.send(chance.choice(COMMANDS.split()), **fields(chance)) for _ in range(ROUNDS)]
    for number in sent:
        try:
            editor.response(number)
        except Refused:
            refused += 1
    assert 0 < refused < ROUNDS
    editor.request("disconnect")
    (tmp_path / "go").touch()
    assert job.wait() == 0 and job.out.count("done") == 2


def test_a_rank_that_talks_nonsense_harms_no_other(plain, run):
    script = plain(f"""
        import random
        from distdebug.rank.core import channel
        kinds = "ended ready hold joining collective notice library source reply errand".split()
        names = "id code crash claim call text step file pid failure reason number".split()
        chance = random.Random(rank)
        for _ in range({ROUNDS} * rank):
            odd = {{n: chance.choice([None, "x", [], [[]], {{}}]) for n in chance.sample(names, 3)}}
            channel.send(chance.choice(kinds), **odd)
        print("done")
    """)
    job = run("-n", 2, script)
    job.talks_nonsense = True
    assert job.out.count("done") == 2 and "Traceback" not in job.err
    assert job.err.count("message is ignored") == 1
