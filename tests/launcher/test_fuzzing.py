"""A running job is sent nonsense, by an editor and by a rank."""

import json
import os
import pickle
import random
import re

from distdebug.model import wire
from distdebug.model.messages import from_rank

from harness import Refused
from harness.messages import example, malformed

KINDS = wire.kinds_in(from_rank)
CRASH = "internal error"  # a fault in distdebug, which is no refusal
ROUNDS = int(os.environ.get("FUZZ_EXAMPLES", 400))
COMMANDS = """attach completions configurationDone continue distdebugSettings evaluate exceptionInfo
goto gotoTargets initialize modules next nonsense pause scopes setBreakpoints
setExceptionBreakpoints setExpression setFunctionBreakpoints setVariable source stackTrace stepIn
stepInTargets stepOut threads variables"""
NUMBERS = """column count frameId levels line sourceReference start startFrame targetId threadId
variablesReference"""
TEXTS = "condition context expression logMessage name path text value"
OTHERS = "breakpoints filters format justMyCode lines singleThread source"
TYPES = {
    name: kind
    for names, kind in [(NUMBERS, int), (TEXTS, str), (OTHERS, None)]
    for name in names.split()
}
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
    """Most have the right type, since one wrong type keeps a request from its handler."""
    found = {}
    for name in chance.sample(list(TYPES), chance.randint(0, 14 >> depth)):
        fitting = [atom for atom in ATOMS if type(atom) is TYPES[name]]
        is_fitting = fitting and chance.random() < 0.9
        found[name] = chance.choice(fitting) if is_fitting else value(chance, depth)
    return found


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
        except Refused as refusal:
            assert CRASH not in str(refusal)
            refused += 1
    assert ROUNDS * 0.05 < refused < ROUNDS * 0.95
    assert "ending" not in str(editor.names()), "a rank's debugger has died"
    editor.request("disconnect")
    (tmp_path / "go").touch()
    assert job.wait() == 0 and job.out.count("done") == 2


def test_a_rank_that_talks_nonsense_harms_no_other(plain, launch, tmp_path):
    lines = [(kind.__name__, fields) for kind in KINDS for fields in malformed(kind)]
    lines += [("NoSuchKind", []), ("GetPulse", []), ("Proceed", [False, None])]
    (tmp_path / "lines.json").write_text(json.dumps(lines))
    script = plain("""
        import json
        from distdebug.model import wire
        from distdebug.rank.core import channel
        pack = wire.pack
        def pack_as_is(message, **numbers):
            if isinstance(message, list):
                return wire.encode(message[0], fields=message[1], **numbers)
            return pack(message, **numbers)
        wire.pack = pack_as_is
        for line in json.load(open("lines.json")) if rank else ():
            channel.send(line)
            channel.ask(line)  # which would wait for ever if it got no answer
        print("done")
    """)
    job = launch("-n", 2, script)
    job.talks_nonsense = True
    assert job.wait() == 0 and job.out.count("done") == 2
    assert CRASH not in job.err and "Traceback" not in job.err
    assert job.err.count("message is ignored") == 1


def test_no_sound_message_crashes_its_handler_however_unexpected(plain, launch, tmp_path):
    """The rank's pid stands for every pid, so that the launcher can signal no other process."""
    last = from_rank.NeedsColdStart  # it ends the run, after which handlers are skipped
    kinds = sorted(KINDS, key=lambda kind: kind is last)
    (tmp_path / "messages").write_bytes(pickle.dumps([example(kind) for kind in kinds]))
    script = plain("""
        import pickle
        from distdebug.rank.core import channel
        if not os.path.exists("messages"):
            sys.exit(print("run again"))
        open(f"begun{rank}", "w").close()
        if rank == 1:
            wait_for("begun0")
            for message in pickle.load(open("messages", "rb")):
                if "pid" in message._fields:
                    message = message._replace(pid=os.getpid())
                if "code" in message._fields:
                    message = message._replace(code=0)
                if type(message).__name__ == "NeedsColdStart":
                    os.remove("messages")
                channel.send(message)
        wait_for("never")
    """)
    job = launch("-n", 2, "--port", 0, script, env={"DISTDEBUG_LOG": "log"})
    assert job.wait() == 0 and job.out.count("run again") == 2
    assert CRASH not in job.err
    received = re.findall(r"from rank 1: (\w+)", (tmp_path / "log").read_text())
    assert set(received) >= {kind.__name__ for kind in KINDS}
