"""The table of commands. Parsing, help and completion are all made from it."""

from __future__ import annotations

import re
from typing import NamedTuple

from distdebug.model.python_text import is_python


class Command(NamedTuple):
    names: str  # the usual one first
    arguments: str
    action: str  # the part of the debugger that runs it, and the method
    text: str

    @property
    def usage(self) -> str:
        return f"{self.names.split()[0]} {self.arguments}".rstrip()


SECTIONS = {
    "Moving": [
        Command("c cont continue", "", "moving.resume", "run all ranks; Ctrl-C pauses them"),
        Command("n next", "", "moving.step_over", "run a line, on every rank that is on it"),
        Command("s step", "", "moving.step_in", "step into a call"),
        Command("r return", "", "moving.step_out", "run until this function returns"),
        Command("until unt", "[LINE]", "moving.until", "run to a later line, or out of a loop"),
        Command("restart run", "", "moving.restart", "run the script again, as it is saved now"),
        Command(
            "lockstep", "on|off", "launcher.lockstep", "step ranks together, or the focus alone"
        ),
    ],
    "Breakpoints": [
        Command(
            "b break",
            "[PLACE[, CONDITION]]",
            "breakpoints.add",
            "break at [FILE:]LINE or [FILE:]FUNCTION, or list them; `b 41, RANK == 2`",
        ),
        Command("tbreak", "PLACE[, CONDITION]", "breakpoints.add_temporary", "break there once"),
        Command("cl clear", "[N ... | FILE:LINE]", "breakpoints.clear", "delete these, or all"),
        Command("condition", "N [EXPR]", "breakpoints.set_condition", "change a condition"),
        Command("disable", "N ...", "breakpoints.disable", "turn breakpoints off"),
        Command("enable", "N ...", "breakpoints.enable", "turn them on again"),
    ],
    "Looking": [
        Command("l list", "[. | LINE | FIRST, LAST]", "looking.list_source", "list source"),
        Command("ll longlist", "", "looking.list_function", "list this function"),
        Command("w where bt", "", "looking.where", "the addressed ranks' stacks, merged"),
        Command("u up", "[N]", "looking.up", "go to the caller's frame"),
        Command("d down", "[N]", "looking.down", "go back"),
        Command("p", "EXPR", "looking.print", "its value on the addressed ranks, grouped"),
        Command("pp", "EXPR", "looking.pretty_print", "the same, with pprint and torch's own text"),
        Command("whatis", "EXPR", "looking.print_type", "its type"),
        Command("locals", "", "looking.list_locals", "the variables of the focused frame"),
        Command(
            "display", "[EXPR]", "looking.display", "show it at each stop where it has changed"
        ),
        Command("undisplay", "[EXPR]", "looking.undisplay", "stop showing it, or all"),
        Command("libraries", "on|off", "prompt.libraries", "step and break in installed code too"),
    ],
    "Ranks": [
        Command("rank", "[N]", "looking.choose_rank", "move the focus"),
        Command(
            "ranks", "[SET]", "looking.choose_ranks", "choose who is addressed: 2, 0,3-5 or all"
        ),
        Command("thread", "[N]", "looking.choose_thread", "list stopped threads, or focus one"),
        Command("status", "", "looking.status", "what every rank is doing, and why the job waits"),
        Command("compare", "EXPR", "launcher.compare", "whose values differ; takes a module too"),
        Command("layout", "EXPR", "launcher.layout", "draw which rank holds which part"),
        Command("gather", "EXPR", "launcher.gather", "the whole of a DTensor"),
        Command("debug", "SET", "launcher.debug", "add ranks that are not yet debugged"),
    ],
    "Leaving": [
        Command("q quit exit", "", "prompt.quit", "end the job; under `attach`, only leave"),
        Command("detach", "", "prompt.detach", "leave, and let the job run on; also Ctrl-D"),
        Command("kill", "", "prompt.kill", "end the job, also under `attach`"),
        Command("h help ?", "[COMMAND]", "prompt.help", "this list, or one command"),
    ],
}
BY_NAME = {n: c for commands in SECTIONS.values() for c in commands for n in c.names.split()}
STATEMENT = Command("!", "STATEMENT", "looking.execute", "")

# pdb's commands that are missing here. These stay Python, since `args` is often a variable.
INSTEAD_OF = {
    **dict.fromkeys(("a", "args"), "`locals` lists the frame's variables"),
    **dict.fromkeys(("j", "jump"), "an editor can jump, and `restart` runs the script again"),
    **dict.fromkeys(("rv", "retval"), "`r` prints what a function returns"),
    "interact": "any Python statement works at this prompt",
    "ignore": "give the breakpoint a condition, as in `condition 1 step == 40`",
    "commands": "`display EXPR` shows a value at each stop",
    "alias": "a file of commands can be piped in",
}
_FOOTER = """\
Anything else is Python, and runs on the addressed ranks; start it with ! if it reads as a command.
Enter repeats the last command. RANK, LOCAL_RANK and WORLD_SIZE are defined."""
_GOES_ON_AS_PYTHON = re.compile(r"[-+*/%@&|^<>!:]*=|[-+*/%@&|^<>,]+\s|(if|and|or|in|is)\s")


def parse(line: str) -> tuple[Command, str]:
    text = line.strip()
    if text.startswith("!"):
        return STATEMENT, text[1:].strip()
    text = re.sub(r"^(q|quit|exit|locals)\(\)$", r"\1", re.sub(r"^(pp?)\(", r"\1 (", text))
    name, argument = (*text.split(maxsplit=1), "", "")[:2]
    command = BY_NAME.get(name)
    # `n = 3` and `rank + 1` are about the script's variables.
    if command is None or (_GOES_ON_AS_PYTHON.match(argument) and is_python(text)):
        return STATEMENT, text
    return command, argument


def help_on(name: str) -> str:
    if name:
        if name not in BY_NAME:
            return f"there is no command {name}; `h` lists them"
        command = BY_NAME[name]
        others = ", ".join(command.names.split()[1:])
        return f"{command.usage}\n  {command.text}" + f"\n  also: {others}" * bool(others)
    width = max(len(command.usage) for command in BY_NAME.values())
    lines = []
    for title, commands in SECTIONS.items():
        lines += [title, *(f"  {command.usage:{width}}  {command.text}" for command in commands)]
    return "\n".join([*lines, _FOOTER])
