"""The page of `diff --html`: a plot of the error along the run, and a table of every tensor."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from html import escape

from distdebug.diagnosis import diff_text
from distdebug.diagnosis.diff_text import Result
from distdebug.model.measurements import Measurement
from distdebug.model.printable import printable
from distdebug.model.ranks import format_ranks
from distdebug.model.recording import BACKWARD, FORWARD, GRADIENT, INPUT, LOSS, UPDATE, WEIGHTS
from distdebug.model.snapshot import place_in_package

# The page's first bytes, by which `diff` knows a file that it may replace.
BEGINNING = "<!doctype html>\n<!-- distdebug diff -->\n"
_WIDTH, _HEIGHT, _LEFT, _TOP, _BOTTOM = 1000, 320, 56, 22, 12
_COLOURS = {
    **dict.fromkeys((INPUT, FORWARD, LOSS), "#2f7ed8"),
    BACKWARD: "#d9822b",
    GRADIENT: "#8e5bd0",
    UPDATE: "#1f9d78",
    WEIGHTS: "#8a8f98",
}
_STYLE = """
:root { color-scheme: light dark; font: 15px/1.45 system-ui, sans-serif }
body { max-width: 1100px; margin: 2rem auto; padding: 0 1rem }
h1 { font-size: 1.3rem; overflow-wrap: anywhere } h2 { font-size: 1.05rem; margin-top: 2rem }
p { margin: .25rem 0; white-space: pre-wrap; overflow-wrap: anywhere }
svg { width: 100%; height: auto } svg text { font-size: 12px; fill: currentColor }
polyline { fill: none; stroke: currentColor; stroke-dasharray: 3 3 }
table { border-collapse: collapse; width: 100%; font-size: 13px }
th { position: sticky; top: 0; background: Canvas; text-align: left }
th, td { padding: .2rem .5rem; border-bottom: 1px solid #8884 }
td:nth-child(3) { overflow-wrap: anywhere }
tr > :nth-child(5), tr > :nth-child(6) { text-align: right; white-space: nowrap }
.wrong { background: #e5484d22 } .first { background: #e5484d55; font-weight: 600 }
tr { scroll-margin-top: 3rem } tr:target { outline: 2px solid #2f7ed8 }
"""
_COLUMNS = (
    "step",
    "phase",
    "module or parameter",
    "tensor",
    "error",
    "tolerance",
    "layout",
    "line",
)


def page(result: Result) -> str:
    picture = {f"  {line}" for line in diff_text.picture(result)}
    title, *details = (line for line in diff_text.lines(result) if line not in picture)
    first = result.verdict.first
    rows = [_row(n, each, each is first, result) for n, each in enumerate(result.measurements)]
    unpaired = [f"<li>{_text(name)}</li>" for name in dict.fromkeys(result.summary.unpaired)]
    at = next((n for n, each in enumerate(result.measurements) if each is first), None)
    return "\n".join(
        [
            f'{BEGINNING}<html lang="en"><head><meta charset="utf-8">',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            '<meta http-equiv="Content-Security-Policy" content="default-src \'none\'; '
            "style-src 'unsafe-inline'\">",
            f"<title>distdebug diff</title><style>{_STYLE}</style></head><body>",
            f"<h1>{_text(title)}</h1>",
            *(f"<p>{_text(line.strip())}</p>" for line in details),
            "<h2>Relative error of each tensor, in the order that they were computed</h2>",
            _plot(result.measurements, result.summary.epsilon, at),
            _legend(),
            "<h2>Every tensor</h2>",
            "" if at is None else f'<p><a href="#t{at}">Go to the first difference</a></p>',
            f"<table><thead><tr>{''.join(f'<th>{name}</th>' for name in _COLUMNS)}</tr></thead>",
            "<tbody>",
            *rows,
            "</tbody></table>",
            *(["<h2>Unpaired</h2><ul>", *unpaired, "</ul>"] if unpaired else []),
            "</body></html>\n",
        ]
    )


def _text(text: str) -> str:
    return escape(printable(text))


def _row(number: int, tensor: Measurement, is_first: bool, result: Result) -> str:
    is_wrong = tensor.is_wrong and tensor not in result.verdict.set_aside
    fit = f"wrong on ranks {format_ranks(tensor.ranks)}" if is_wrong else tensor.layout or "unknown"
    place = place_in_package(tensor.file, tensor.line) if tensor.file else ""
    texts = (str(tensor.step), tensor.phase, tensor.name or "the model", tensor.slot)
    sizes = map(diff_text.size_of, (tensor.error, tensor.tolerance))
    cells = [
        *(f"<td>{_text(text)}</td>" for text in texts),
        *(f"<td>{size}</td>" for size in sizes),
        f'<td>{_text(fit)}</td><td title="{_text(tensor.source)}">{_text(place)}</td>',
    ]
    kind = "first" if is_first else "wrong" if is_wrong else ""
    return f'<tr id="t{number}" class="{kind}">{"".join(cells)}</tr>'


def _legend() -> str:
    phases = (WEIGHTS, FORWARD, BACKWARD, GRADIENT, UPDATE)
    dots = (f'<span style="color:{_COLOURS[phase]}">●</span> {phase}' for phase in phases)
    return (
        f"<p>{' &nbsp; '.join(dots)} &nbsp; ┄ tolerance. An error of 0 is on the lowest line.</p>"
    )


def _plot(tensors: Sequence[Measurement], epsilon: float, first: int | None) -> str:
    lowest, highest = math.floor(math.log10(epsilon)) - 1, 1

    def x(number: int) -> float:
        return round(_LEFT + (number + 0.5) / max(len(tensors), 1) * (_WIDTH - _LEFT - 4), 1)

    def y(error: float) -> float:
        power = min(max(math.log10(error) if error else lowest, lowest), highest)
        share = (highest - power) / (highest - lowest)
        return round(_TOP + share * (_HEIGHT - _TOP - _BOTTOM), 1)

    parts = []
    for power in range(lowest, highest + 1):
        at = y(10.0**power)
        parts.append(f'<path d="M{_LEFT} {at}H{_WIDTH}" stroke="#8884"/>')
        parts.append(f'<text x="{_LEFT - 6}" y="{at + 4}" text-anchor="end">1e{power}</text>')
    starts = {tensor.step: number for number, tensor in reversed(list(enumerate(tensors)))}
    for step, number in starts.items():
        parts.append(f'<path d="M{x(number)} 4V{_HEIGHT - _BOTTOM}" stroke="#8888"/>')
        parts.append(f'<text x="{x(number) + 4}" y="14">step {step}</text>')
    # Updates are judged by other rules, so the line of the tolerance has gaps there.
    for has_line, run in itertools.groupby(enumerate(tensors), lambda n: n[1].phase != UPDATE):
        points = " ".join(f"{x(n)},{y(each.tolerance)}" for n, each in run if each.tolerance)
        parts += [f'<polyline points="{points}"/>'] if has_line else []
    for number, each in enumerate(tensors):
        label = _text(f"{each.phase} {each.name} {each.slot}: {diff_text.size_of(each.error)}")
        colour = _COLOURS.get(each.phase, "currentColor")
        dot = f'<circle cx="{x(number)}" cy="{y(each.error)}" r="2.2" fill="{colour}">'
        parts.append(f'<a href="#t{number}">{dot}<title>{label}</title></circle></a>')
    if first is not None:
        parts.append(f'<path d="M{x(first)} {_TOP}V{_HEIGHT - _BOTTOM}" stroke="#e5484d"/>')
    box = f'viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="The error of each tensor"'
    return f"<svg {box}>{''.join(parts)}</svg>"
