"""The table of commands, for the prompt and for editors' consoles.

Parsing, help and completion are all made from it.
"""

from __future__ import annotations

import re
from typing import NamedTuple

from distdebug.model.python_text import is_python


class Command(NamedTuple):
    """A command: its names, its help, and the methods that run it."""

    names: str  # separated by spaces, the usual one first
    arguments: str
    action: str  # at the prompt: PART.METHOD, which Prompt._run_command resolves
    text: str
    console: str = ""  # in a console: the method of ConsoleCommands, which is also its one name
    yields: bool = False  # Python comes first: `args` prints the script's variable, if there is one

    @property
    def usage(self) -> str:
        return f"{self.names.split()[0]} {self.arguments}".rstrip()


_AS_IN_CONSOLE = "prompt.pass_on"
SECTIONS = {
    "Moving": [
        Command("c cont continue", "", "control.resume", "run all ranks; Ctrl-C pauses them"),
        Command("n next", "", "control.step_over", "run a line, on every rank that is on it"),
        Command("s step", "", "control.step_in", "step into a call"),
        Command("r return", "", "control.step_out", "run until this function returns"),
        Command("until unt", "[LINE]", "control.until", "run to a later line, or out of a loop"),
        Command("j jump", "LINE", "control.jump", "make this line the next to run", yields=True),
        Command(
            "restart run",
            "[origin]",
            "control.restart",
            "run the script again; with `origin`, stop where --check-nan's value was made",
        ),
        Command(
            "restart", "origin", "", "rerun, and stop where --check-nan's value was made", "restart"
        ),
        Command(
            "lockstep",
            "on|off",
            _AS_IN_CONSOLE,
            "step ranks together; after `lockstep off`, the focus steps alone",
            "lockstep",
        ),
    ],
    "Breakpoints": [
        Command(
            "b break",
            "[PLACE[, CONDITION]]",
            "breakpoints.add",
            "break at [FILE:]LINE, [FILE:]FUNCTION or MODULE, or list them; `b 41, RANK == 2`",
        ),
        Command(
            "break",
            "[MODULE[, CONDITION]]",
            "",
            "stop in that module's forward, or list those",
            "break",
        ),
        Command("clear", "N ... | all", "", "delete what `break` has set", "clear"),
        Command("tbreak", "PLACE[, CONDITION]", "breakpoints.add_temporary", "break there once"),
        Command("cl clear", "[N ... | FILE:LINE]", "breakpoints.clear", "delete these, or all"),
        Command("condition", "N [EXPR]", "breakpoints.set_condition", "change a condition"),
        Command(
            "ignore",
            "N [COUNT]",
            "breakpoints.ignore",
            "let each rank pass it COUNT times",
            yields=True,
        ),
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
        Command("args a", "", "inspect.list_arguments", "this function's arguments", yields=True),
        Command(
            "retval rv", "", "control.show_returned", "what the last call returned", yields=True
        ),
        Command(
            "display", "[EXPR]", "inspect.display", "show it at each stop where it has changed"
        ),
        Command("undisplay", "[EXPR]", "inspect.undisplay", "stop showing it, or all"),
        Command(
            "libraries",
            "on|off|NAME",
            "prompt.libraries",
            "step and break in installed code too, or in one package",
            "libraries",
        ),
    ],
    "Ranks": [
        Command("rank", "[N]", "inspect.choose_rank", "move the focus"),
        Command(
            "ranks",
            "[SET]",
            "inspect.choose_ranks",
            "choose who runs Python: 2, 0,3-5, all, or dp=1,tp=0",
            "ranks",
        ),
        Command("thread", "[N]", "inspect.choose_thread", "list stopped threads, or focus one"),
        Command("status", "", "inspect.status", "what every rank is doing, and why the job waits"),
        Command(
            "history",
            "[N]",
            _AS_IN_CONSOLE,
            "each rank's latest communication, side by side",
            "history",
            yields=True,
        ),
        Command(
            "compare",
            "EXPR [over GROUP]",
            _AS_IN_CONSOLE,
            "whose values differ; takes a module too",
            "compare",
        ),
        Command(
            "layout",
            "EXPR",
            _AS_IN_CONSOLE,
            "which rank holds which part; takes a module too",
            "layout",
        ),
        Command(
            "gather",
            "EXPR [dim=D|sum] [over GROUP]",
            _AS_IN_CONSOLE,
            "put a tensor's parts together, as `_`",
            "gather",
        ),
        Command(
            "shard",
            "[PATTERN dim=D [over GROUP] | clear]",
            _AS_IN_CONSOLE,
            "declare parameters that the script cuts by hand",
            "shard",
            yields=True,
        ),
        Command("debug", "SET", _AS_IN_CONSOLE, "add ranks that are not yet debugged", "debug"),
    ],
    "Leaving": [
        Command("q quit exit", "", "prompt.quit", "end the job; under `attach`, only leave"),
        Command("detach", "", "prompt.detach", "leave, and let the job run on; also Ctrl-D"),
        Command("kill", "", "prompt.kill", "end the job, also under `attach`"),
        Command("h help ?", "[COMMAND]", "prompt.help", "list the commands", "help"),
    ],
}
_ALL = [command for commands in SECTIONS.values() for command in commands]
BY_NAME = {name: command for command in _ALL if command.action for name in command.names.split()}
_IN_CONSOLE = {command.console: command for command in _ALL if command.console}
# `all: EXPR`, `0,2: EXPR` and `tp=0: EXPR`. None of these is a Python expression.
ON_RANKS = re.compile(r"\s*(all|\d[\d,\- ]*|\w+=\d[\w=,\- ]*):(?!=)\s*(.*)", re.DOTALL)
STATEMENT = Command("!", "STATEMENT", "inspect.execute", "")

# Hints for pdb's missing commands. Their names are tried as Python, since one may be a variable.
INSTEAD_OF = {
    "interact": "any Python statement works at this prompt",
    "commands": "`display EXPR` shows a value at each stop",
    "alias": "a file of commands can be piped in",
}
_FOOTER = """\
Anything else is Python, and runs on the addressed ranks; start it with ! if it reads as a command.
`all: EXPR`, `1,3: EXPR` and `tp=0: EXPR` run on those ranks. ;; separates commands.
Enter repeats the last command. RANK, LOCAL_RANK and WORLD_SIZE are defined."""
_CONSOLE_HEADER = [
    ("all: EXPR", "evaluate on all stopped ranks at once, so that a collective works"),
    ("1,3: EXPR", "evaluate on these ranks; also tp=0: EXPR"),
    ("distdebug status", "what every rank is doing, and why the job waits"),
]
_CONSOLE_FOOTER = (
    "RANK, LOCAL_RANK and WORLD_SIZE can be used here, in conditions and in logpoints."
)
_STRING_OR_SEPARATOR = re.compile(
    r"""('''|"{3}|'|")(?:\\.|(?!\1)[^\\])*(?:\1|$)|#.*|(?P<separator>;;)""", re.DOTALL
)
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
    may_be_python = command and argument and (command.yields or _GOES_ON_AS_PYTHON.match(argument))
    if command is None or (may_be_python and is_python(text)):
        return STATEMENT, text
    return command, argument


def parse_in_console(text: str) -> tuple[Command | None, str]:
    """As `parse`, but only what is not Python is a command, or else the command's name alone."""
    name, argument = (*text.strip().split(maxsplit=1), "", "")[:2]
    command = _IN_CONSOLE.get(name)
    if command is None or not argument:
        return command, ""
    # `compare (a, b)` is the command, and `compare - 1` is about the script's own variable.
    is_bracketed = command.arguments.startswith("EXPR") and argument[0] in "(["
    return (command, argument) if is_bracketed or not is_python(text.strip()) else (None, "")


def split(line: str) -> list[str]:
    """Split a line at each `;;` that is outside strings and comments."""
    cuts = (
        [found.start() for found in _STRING_OR_SEPARATOR.finditer(line) if found["separator"]]
        if ";;" in line
        else []
    )
    return [line[a + 2 : b] for a, b in zip([-2, *cuts], [*cuts, len(line)], strict=True)]


def in_condition(function: str, *arguments: object) -> str:
    """A call of a function in rank/evaluate/conditions.py, for a breakpoint's condition."""
    module = "__import__('importlib').import_module('distdebug.rank.evaluate.conditions')"
    return f"{module}.{function}({', '.join(map(repr, arguments))})"


def help_on(name: str) -> str:
    if name:
        if name not in BY_NAME:
            return f"there is no command {name}; `h` lists them"
        command = BY_NAME[name]
        others = ", ".join(command.names.split()[1:])
        return f"{command.usage}\n  {command.text}" + (f"\n  also: {others}" if others else "")
    lines = []
    for title, commands in SECTIONS.items():
        lines += [title, *(f"  {_row(c.usage, c.text)}" for c in commands if c.action)]
    return "\n".join([*lines, _FOOTER])


def help_in_console() -> str:
    rows = [(c.usage, c.text) for c in _IN_CONSOLE.values() if c.console != "help"]
    return "\n".join([*(_row(*row) for row in (*_CONSOLE_HEADER, *rows)), _CONSOLE_FOOTER])


def _row(usage: str, text: str) -> str:
    return f"{usage:26}  {text}"
