"""Edits JSON with comments as text, so that every byte outside the edit stays as it was."""

from __future__ import annotations

import json
import re
from typing import Any

from distdebug.editors.jsonc import Node, parse

Path = tuple[str | int, ...]


class Document:
    """The text of a JSON file being edited. New text follows its line ends and indentation."""

    def __init__(self, text: str) -> None:
        """Raises jsonc.ParseError if the text is malformed. Empty text becomes an empty object."""
        newline = re.search(r"\r\n|\r|\n", text)
        indented = re.search(r'[\r\n]([ \t]+)"', text)
        self._newline = newline[0] if newline else "\n"
        self._unit = indented[1] if indented else "    "
        if parse(text) is None:
            ends_line = text.lstrip("\ufeff")[-1:] in ("", "\r", "\n")
            text += ("" if ends_line else self._newline) + "{}" + self._newline
        self._set_text(text)

    def node(self, path: Path) -> Node:
        node = self._root
        for step in path:
            item = node.items[step] if isinstance(step, int) else node.find(step)
            assert item is not None
            node = item.node
        return node

    def set(self, path: Path, key: str, value: Any) -> None:
        item = self.node(path).find(key)
        if item is None:
            self.append(path, value, key)
        elif item.node.value != value:
            self._splice(
                item.node.start, item.node.end, self._render(value, self._indent_at(item.start))
            )

    def append(self, path: Path, value: Any, key: str | None = None) -> None:
        container = self.node(path)
        outer = self._indent_at(container.start)
        last = container.items[-1] if container.items else None
        on_own_line = last is not None and self._line_start(last.start) > container.start
        indent = self._indent_at(last.start) if last and on_own_line else outer + self._unit
        name = "" if key is None else f"{json.dumps(key)}: "
        added = self._newline + indent + name + self._render(value, indent)
        if last and last.comma is not None:
            added += ","
        end = container.content_end
        if self._line_start(container.end - 1) <= end:
            added += self._newline + outer
        if last and last.comma is None:
            self._splice(last.node.end, end, "," + self.text[last.node.end : end] + added)
        else:
            self._splice(end, end, added)

    def remove(self, path: Path, key: str) -> None:
        """Remove the member `key` from the object at `path`, and keep any comments beside it."""
        container = self.node(path)
        if (item := container.find(key)) is None:
            return
        text, start, end = self.text, item.start, item.node.end
        if item.comma is not None:
            text = text[: item.comma] + text[item.comma + 1 :]
        line_start = self._line_start(start)
        blank_rest = re.compile(r"[ \t]*(\r\n|\r|\n)").match(text, end)
        if blank_rest and not text[line_start:start].strip():
            start, end = line_start, blank_rest.end()
        text = text[:start] + text[end:]
        if item.comma is None and len(container.items) > 1:
            comma = container.items[-2].comma
            assert comma is not None
            text = text[:comma] + text[comma + 1 :]
        self._set_text(text)

    def _splice(self, start: int, end: int, new: str) -> None:
        self._set_text(self.text[:start] + new + self.text[end:])

    def _set_text(self, text: str) -> None:
        root = parse(text)
        assert root is not None
        self.text, self._root = text, root

    def _render(self, value: Any, indent: str) -> str:
        spread = None if isinstance(value, list) else self._unit
        return json.dumps(value, indent=spread, ensure_ascii=False).replace(
            "\n", self._newline + indent
        )

    def _line_start(self, offset: int) -> int:
        return max(self.text.rfind("\n", 0, offset), self.text.rfind("\r", 0, offset)) + 1

    def _indent_at(self, offset: int) -> str:
        line = self.text[self._line_start(offset) : offset]
        return line[: len(line) - len(line.lstrip(" \t"))]
