"""The commands that show things: source, stacks, values, and where the ranks have stopped."""

from __future__ import annotations

import asyncio
import re
from collections.abc import Callable, Iterable

from distdebug.dap.client import CommandError
from distdebug.dap.framing import Json
from distdebug.diagnosis import stacks, status_text
from distdebug.display import source
from distdebug.display.screen import Screen
from distdebug.model import commands, meshes
from distdebug.model.errors import UsageError
from distdebug.model.process_id import ProcessId, name_processes
from distdebug.model.python_text import is_python
from distdebug.model.ranks import as_count, name_ranks, parse_ranks
from distdebug.model.snapshot import Frame, place_in_package
from distdebug.terminal import scopes
from distdebug.terminal.breakpoints import Breakpoints
from distdebug.terminal.view import View, function_of, path_of, with_title

_LINES_LISTED = 11
_NOTHING_TO_SAY = re.compile(r"ranks? [\d,-]+: (None|not stopped \(.*\))|\(ranks? .* no .*\)")
_HAS_VALUE = re.compile(r"^ranks? [\d,-]+: (?!NameError|not stopped \(|stopped, but)", re.MULTILINE)
_WITHOUT_STATE = re.compile(r"[^(]*(\((\S+=\d+,? ?)*(on \S+)?\))?")  # a thread's name
_LOCAL_CHARACTERS = 160


class InspectCommands:
    """Runs the commands that show the job's state, and owns the `display` expressions."""

    def __init__(
        self, view: View, breakpoints: Breakpoints, screen: Screen, show: Callable[[str], None]
    ) -> None:
        self._view = view
        self._breakpoints = breakpoints
        self._screen = screen
        self._show = show
        self._displays: dict[str, str] = {}

    async def tell_of_stops(self, threads: Iterable[int], with_source: bool) -> None:
        """Print where these threads have stopped, with one line for each place and reason."""
        view = self._view
        await view.read_threads()
        threads = sorted(
            {t for t in threads if t in view.stops}, key=lambda t: (t != view.thread, t)
        )
        groups: dict[str, list[ProcessId]] = {}
        hit = []
        for thread, stack in zip(
            threads, await asyncio.gather(*map(view.stack, threads)), strict=True
        ):
            stop = view.stops.get(thread, {})
            reason = stop.get("description") or stop.get("reason", "")
            position = stop.get("distdebugPosition", "")
            module = position.partition(",")[0]
            point = stack and self._breakpoints.at(path_of(stack[0]), stack[0]["line"], module)
            if stop.get("reason") == "exception":
                reason = stop["text"]
            elif stop.get("reason") == "breakpoint" and point and point.is_enabled:
                reason = f"breakpoint {point.number}{', now deleted' if point.is_temporary else ''}"
                if point not in hit:
                    hit.append(point)
            elif stop.get("hitBreakpointIds") or reason in ("step", "goto"):
                reason = ""
            is_main = thread in view.main_threads.values()
            name = "" if is_main else view.names.get(thread, "").partition(": ")[2]
            where = (
                f"at {_place(stack[0], function_of(stack[0]))}" if stack else "outside your code"
            )
            where += f", on {name}" if name else ""
            reason = reason.replace("Waiting in", "waiting in")
            where += f" ({reason})" if reason else ""
            where += f" [{position}]" if position else ""
            groups.setdefault(where, []).append(view.process_of(thread))
        for point in hit:
            self._breakpoints.note_hit(point)
        for number, (where, processes) in enumerate(groups.items()):
            self._show(f"{name_processes(processes)} stopped {where}")
            if with_source and number == 0 and view.thread in threads:
                await self._show_line()
        if with_source:
            await self._refresh_displays()

    # Source

    async def list_source(self, argument: str) -> None:
        frame, view = await self._view.frame(), self._view
        numbers = (
            [part.strip() for part in argument.split(",")] if argument not in ("", ".") else []
        )
        if len(numbers) > 2 or None in map(as_count, numbers):
            raise CommandError("write `l`, `l .`, `l LINE` or `l FIRST, LAST`")
        if len(numbers) == 2:
            first, last = map(int, numbers)
            last = last if last >= first else first + last  # a count, as in pdb
        else:
            middle = int(numbers[0]) if numbers else frame["line"]
            goes_on = not argument and view.listed_to is not None
            first = (view.listed_to or 0) + 1 if goes_on else max(middle - _LINES_LISTED // 2, 1)
            last = first + _LINES_LISTED - 1
        view.listed_to = last
        if self._print_lines(frame, first, last) < last:
            self._show("[end of file]")

    async def list_function(self, argument: str) -> None:
        frame = await self._view.frame()
        text = scopes.read(path_of(frame))
        self._print_lines(frame, *scopes.extent(text, function_of(frame), frame["line"]))

    def _print_lines(self, frame: Json, first: int, last: int) -> int:
        """Print a range of the frame's source, and return how many lines the file has."""
        text = scopes.read(path_of(frame))
        lines = source.highlighted(text) if self._screen.answers_in_colour else source.plain(text)
        rows = []
        for number in range(max(first, 1), min(last, len(lines)) + 1):
            mark = "B" if self._breakpoints.at(path_of(frame), number) else " "
            arrow = "->" if number == frame["line"] else "  "
            rows.append(f"{number:4} {mark}{arrow} {lines[number - 1]}".rstrip())
        self._screen.answer(rows)
        return len(lines)

    async def _show_line(self) -> None:
        try:
            frame = await self._view.frame()
            self._print_lines(frame, frame["line"], frame["line"])
        except CommandError:  # code that has no file
            pass

    # Frames and ranks

    async def where(self, argument: str) -> None:
        view, ranks = self._view, sorted(self._view.addressed)
        found = await asyncio.gather(*(view.stack(view.thread_of(rank)) for rank in ranks))
        frames = (
            [Frame(path_of(f), f["line"], f["name"], False) for f in stack] for stack in found
        )
        lines = stacks.merged(dict(zip(ranks, frames, strict=True)))
        if absent := [rank for rank, stack in zip(ranks, found, strict=True) if not stack]:
            lines.append(f"{name_ranks(absent, 'is', 'are')} not in your code")
        if stack := await view.stack(view.thread):
            frame = stack[min(view.depth, len(stack) - 1)]
            lines.append(f"> {view.process_of(view.thread).label} is shown at {_place(frame)}")
        self._show("\n".join(lines))

    async def up(self, argument: str, direction: int = 1) -> None:
        if argument and as_count(argument) is None:
            raise CommandError("write the number of frames, such as 2, or nothing")
        view = self._view
        await view.frame()
        outermost = len(await view.stack(view.thread)) - 1
        depth = max(0, min(view.depth + direction * int(argument or 1), outermost))
        if depth == view.depth:
            raise CommandError(f"this is the {'outer' if direction > 0 else 'inner'}most frame")
        view.focus(view.thread, depth)
        await self._show_focus()

    async def down(self, argument: str) -> None:
        await self.up(argument, direction=-1)

    async def choose_rank(self, argument: str) -> None:
        view = self._view
        await view.read_threads()
        if argument:
            rank, *more = await self._ranks(argument)
            if more:
                raise CommandError(f"the focus is one rank; did you mean `ranks {argument}`?")
            view.focus(view.thread_of(rank))
        await self._show_focus()

    async def choose_thread(self, argument: str) -> None:
        view = self._view
        await view.read_threads()
        stopped = {str(thread): thread for thread in sorted(view.stops)}
        if argument in stopped:
            view.focus(stopped[argument])
            await self._show_focus()
        elif argument:
            raise CommandError(f"no thread {argument} is stopped; `thread` lists those that are")
        else:
            rows = (
                f"{'>' if t == view.thread else ' '} {t:3} {view.names[t]}"
                for t in stopped.values()
            )
            self._show("\n".join(rows) or "no thread is stopped")

    async def choose_ranks(self, argument: str) -> None:
        view = self._view
        view.addressed = await self._ranks(argument) if argument else view.addressed
        self._show(f"expressions, statements and `w` go to {name_ranks(view.addressed)}")
        if view.rank_of(view.thread) not in view.addressed and argument:
            await self.choose_rank(str(min(view.addressed)))

    async def _ranks(self, text: str) -> frozenset[int]:
        try:
            if "=" not in text:
                return parse_ranks(text, self._view.world_size)
            ranks = (await self._view.connection.call("distdebugStatus"))["ranks"]
            return meshes.select(text, {rank["rank"]: rank.get("mesh", {}) for rank in ranks})
        except UsageError as error:
            raise CommandError(str(error)) from None

    async def _show_focus(self) -> None:
        view = self._view
        name, stack = view.names[view.thread], await view.stack(view.thread)
        name = re.sub(r", .+:\d+\)$", ")", name)  # drop FILE:LINE, which is printed below
        if view.thread not in view.stops and _WITHOUT_STATE.fullmatch(name):
            name += " (running)"
        self._show(f"{name} is at {_place(await view.frame())}" if stack else name)
        await self._show_line()

    # Values

    async def print(self, argument: str) -> None:
        self._show(await self._view.evaluate_addressed(_required(argument, "p")))

    async def pretty_print(self, argument: str) -> None:
        code = f"__import__('pprint').pformat(({_required(argument, 'pp')}\n))"
        options: Json = {"context": "clipboard", "format": {"rawString": True}}
        self._show(await self._view.evaluate_addressed(code, **options))

    async def print_type(self, argument: str) -> None:
        await self.print(f"type(({_required(argument, 'whatis')}\n))")

    async def list_locals(self, argument: str) -> None:
        call = self._view.connection.call
        found = (await call("scopes", frameId=(await self._view.frame())["id"]))["scopes"]
        if not found:
            raise CommandError(f"rank {self._view.rank_of(self._view.thread)} is running")
        listed = await call("variables", variablesReference=found[0]["variablesReference"])
        # Skip debugpy's groups, such as `special variables`, and its rows for returned values.
        own = [row for row in listed["variables"] if row["name"].isidentifier()]
        rows = (f"{row['name']} = {_in_one_line(row['value'])}" for row in own)
        self._show("\n".join(rows) or "this frame has no variables")

    async def list_arguments(self, argument: str) -> None:
        frame = await self._view.frame()
        names = scopes.parameters(scopes.read(path_of(frame)), function_of(frame), frame["line"])
        for name in names:
            answer = (await self._view.evaluate_addressed(name)).split("\n")
            # A module's text has a line for each of its layers.
            answer = [
                line + "...)" * line.endswith("(")
                for line in answer
                if line.startswith(("rank", "(rank"))
            ]
            self._show(with_title(f"{name} =", "\n".join(map(_in_one_line, answer))))
        if not names:
            self._show(f"{function_of(frame)} has no arguments")

    async def print_if_defined(self, name: str) -> bool:
        """Print a variable, and return True, if any addressed rank has one of this name."""
        answer = await self._view.evaluate_addressed(name)
        if is_defined := bool(_HAS_VALUE.search(answer)):
            self._show(answer)
        return is_defined

    async def execute(self, code: str) -> None:
        """Run Python on the addressed ranks. As in a REPL, a result of None is not printed."""
        answer = await self._view.evaluate_addressed(_required(code, "!"))
        lines, word = answer.split("\n"), code.split()[0]
        is_unknown = all(f"name {word!r} is not defined" in line for line in lines)
        is_misread = re.match(r"\w+ +\w", code) and not is_python(code)
        if word in commands.INSTEAD_OF and (is_misread or (is_unknown and word == code)):
            raise CommandError(f"pdb's `{word}` is not here; {commands.INSTEAD_OF[word]}")
        if not (
            all(map(_NOTHING_TO_SAY.fullmatch, lines)) and any(n.endswith("None") for n in lines)
        ):
            self._show(answer)
        elif skipped := [line for line in lines if not line.endswith("None")]:
            self._show("\n".join(skipped))

    async def display(self, argument: str) -> None:
        for expression in [argument] if argument else list(self._displays):
            self._displays[expression] = ""
        if not self._displays:
            self._show("nothing is displayed; write `display EXPR`")
        await self._refresh_displays()

    async def undisplay(self, argument: str) -> None:
        if argument and argument not in self._displays:
            raise CommandError(f"{argument} is not displayed; `display` lists what is")
        self._displays = {
            e: value for e, value in self._displays.items() if argument not in ("", e)
        }

    async def _refresh_displays(self) -> None:
        for expression, before in list(self._displays.items()):
            try:
                now = await self._view.evaluate_addressed(expression)
            except CommandError as error:
                now = str(error)
            if now != before:
                self._displays[expression] = now
                self._show(with_title(f"display {expression}:", now))

    async def status(self, argument: str) -> None:
        self._show(
            "\n".join(status_text.in_full(await self._view.connection.call("distdebugStatus")))
        )


def _place(frame: Json, name: str = "") -> str:
    return f"{place_in_package(path_of(frame), frame['line'])} in {name or frame['name']}"


def _in_one_line(text: str) -> str:
    line = " ".join(text.split())
    return line if len(line) <= _LOCAL_CHARACTERS else line[: _LOCAL_CHARACTERS - 3] + "..."


def _required(argument: str, command: str) -> str:
    if not argument:
        raise CommandError(f"write an expression after `{command}`")
    return argument
