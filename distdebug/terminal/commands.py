"""The table of commands. Parsing, help and completion are all made from it."""

from __future__ import annotations

import re
from typing import NamedTuple

from distdebug.model.python_text import is_python


class Command(NamedTuple):
    """A command of the prompt: its names, its help, and the method that runs it."""

    names: str  # separated by spaces, the usual one first
    arguments: str
    action: str  # PART.METHOD, which Prompt._run_command resolves
    text: str

    @property
    def usage(self) -> str:
        return f"{self.names.split()[0]} {self.arguments}".rstrip()


SECTIONS = {
    "Moving": [
        Command("c cont continue", "", "control.resume", "run all ranks; Ctrl-C pauses them"),
        Command("n next", "", "control.step_over", "run a line, on every rank that is on it"),
        Command("s step", "", "control.step_in", "step into a call"),
        Command("r return", "", "control.step_out", "run until this function returns"),
        Command("until unt", "[LINE]", "control.until", "run to a later line, or out of a loop"),
        Command("restart run", "", "control.restart", "run the script again, as it is saved now"),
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
        Command("l list", "[. | LINE | FIRST, LAST]", "inspect.list_source", "list source"),
        Command("ll longlist", "", "inspect.list_function", "list this function"),
        Command("w where bt", "", "inspect.where", "the addressed ranks' stacks, merged"),
        Command("u up", "[N]", "inspect.up", "go to the caller's frame"),
        Command("d down", "[N]", "inspect.down", "go back"),
        Command("p", "EXPR", "inspect.print", "its value on the addressed ranks, grouped"),
        Command("pp", "EXPR", "inspect.pretty_print", "the same, with pprint and torch's own text"),
        Command("whatis", "EXPR", "inspect.print_type", "its type"),
        Command("locals", "", "inspect.list_locals", "the variables of the focused frame"),
        Command(
            "display", "[EXPR]", "inspect.display", "show it at each stop where it has changed"
        ),
        Command("undisplay", "[EXPR]", "inspect.undisplay", "stop showing it, or all"),
        Command("libraries", "on|off", "prompt.libraries", "step and break in installed code too"),
    ],
    "Ranks": [
        Command("rank", "[N]", "inspect.choose_rank", "move the focus"),
        Command(
            "ranks", "[SET]", "inspect.choose_ranks", "choose who is addressed: 2, 0,3-5 or all"
        ),
        Command("thread", "[N]", "inspect.choose_thread", "list stopped threads, or focus one"),
        Command("status", "", "inspect.status", "what every rank is doing, and why the job waits"),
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
STATEMENT = Command("!", "STATEMENT", "inspect.execute", "")

# Hints for pdb's missing commands. Their names are tried as Python, as `args` is often a variable.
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
    """Return the command and its argument. A line that is no command is a Python statement."""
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
        return f"{command.usage}\n  {command.text}" + (f"\n  also: {others}" if others else "")
    width = max(len(command.usage) for command in BY_NAME.values())
    lines = []
    for title, commands in SECTIONS.items():
        lines += [title, *(f"  {command.usage:{width}}  {command.text}" for command in commands)]
    return "\n".join([*lines, _FOOTER])
