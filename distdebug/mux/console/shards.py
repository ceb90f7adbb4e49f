"""`shard`: the user's declarations of which parameters the script cuts by hand."""

from __future__ import annotations

from collections.abc import Mapping

from distdebug.dap.framing import Json
from distdebug.model.leaves import Declaration
from distdebug.model.ranks import name_ranks
from distdebug.mux.console.arguments import Arguments
from distdebug.mux.console.frame_calls import Calls, ask_all, name_failures
from distdebug.mux.target.link import Refusal


class Shards:
    """Owns the declarations, which last for the session, and applies them to stopped ranks."""

    def __init__(self) -> None:
        self._declarations: list[Declaration] = []

    def __bool__(self) -> bool:
        return bool(self._declarations)

    def listing(self) -> str:
        lines = (
            f"shard {each.patterns} dim={each.dim}" + (f" over {each.over}" if each.over else "")
            for each in self._declarations
        )
        return (
            "\n".join(lines) or "no shards are declared; write `shard PATTERN dim=D [over GROUP]`"
        )

    def begin_run(self) -> None:
        """Forget the groups' ranks, since the next run may form other groups."""
        self._declarations = [each._replace(groups=()) for each in self._declarations]

    async def clear(self, calls: Calls) -> str:
        self._declarations = []
        await _apply(calls, [])
        return "no shards are declared now"

    async def declare(self, calls: Calls, given: Arguments) -> str:
        assert given.dim is not None
        new = Declaration(given.subject, given.dim, given.over)
        kept = [each for each in self._declarations if each.patterns != new.patterns]
        answers = await _apply(calls, [*kept, new])
        outcomes = {rank: answer["outcomes"][-1] for rank, answer in answers.items()}
        if problem := _problem(outcomes):
            await _apply(calls, self._declarations)
            raise Refusal(problem)
        groups = sorted({tuple(o["members"]) for o in outcomes.values() if "members" in o})
        self._declarations = [*kept, new._replace(groups=groups)]
        count = max(outcome.get("count", 0) for outcome in outcomes.values())
        over = ", and over ".join(map(name_ranks, groups[:4])) + (", ..." if groups[4:] else "")
        tensors = "1 tensor is" if count == 1 else f"{count} tensors are"
        return f"{tensors} cut along dim {new.dim}, over {over}"

    async def apply(self, calls: Calls) -> None:
        """Mark the tensors again: the script may have replaced some, or a rank may be new here."""
        if self._declarations:
            await _apply(calls, self._declarations)


async def _apply(calls: Calls, declarations: list[Declaration]) -> dict[int, Json]:
    answers, failures = await ask_all(
        calls, lambda call: call.ask("match_shards", declarations=declarations)
    )
    if not answers:
        raise Refusal(name_failures(failures) or "no rank is stopped")
    sizes = {(r, path): size for r, a in answers.items() for path, _, size in a["sizes"]}
    uneven: dict[int, Json] = {}
    for rank, answer in answers.items():
        for path, members, own in answer["sizes"]:
            along = [sizes.get((member, path), own) for member in members]
            if len(set(along)) > 1:
                uneven.setdefault(rank, {})[path] = along
    await ask_all(
        {rank: calls[rank] for rank in uneven},
        lambda call: call.ask("resize_shards", uneven=uneven[call.thread.rank]),
    )
    return answers


def _problem(outcomes: Mapping[int, Json]) -> str:
    """Why a declaration is of no use. Under pipeline parallelism, some ranks may match nothing."""
    grouped = [outcome for outcome in outcomes.values() if "members" in outcome]
    if not grouped:
        return name_failures({rank: outcome["problem"] for rank, outcome in outcomes.items()})
    if unused := [p for p in grouped[0]["unused"] if all(p in o["unused"] for o in grouped)]:
        names = grouped[0]["names"]
        known = f"there are {names}" if names else "the script has built no such module so far"
        return f"no plain parameter or buffer is called {unused[0]}; {known}"
    if not any(outcome["count"] for outcome in grouped):
        return next(str(outcome["problem"]) for outcome in grouped if outcome["problem"])
    return ""
