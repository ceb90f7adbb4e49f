"""Parses JSON with comments and trailing commas, as VS Code does, and records each offset."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass, field
from typing import Any

MAX_DEPTH = 100
# VS Code's scanner takes all of these as white space, the byte-order mark included.
_SPACE = " \t\r\n\v\f\u00a0\u1680\u2000-\u200b\u2028\u2029\u202f\u205f\u3000\ufeff"
_TRIVIA = re.compile(rf"[{_SPACE}]+|(?P<comment>//[^\r\n]*|/\*.*?\*/)", re.DOTALL)
_SCALAR = re.compile(
    r'"(?:[^"\\\r\n]|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})*"'
    r"|-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?|true|false|null"
)


class ParseError(Exception):
    """The text is malformed. The message names the line and the problem."""

    def __init__(self, text: str, offset: int, problem: str) -> None:
        line = len(re.findall(r"\r\n|\r|\n", text[:offset])) + 1
        super().__init__(f"line {line}: {problem}")


@dataclass
class Node:
    """A parsed JSON value, and its span in the text."""

    start: int
    end: int
    value: Any
    items: list[Item] = field(default_factory=list)
    content_end: int = 0  # in a list or object: after its last item, comma or comment

    def find(self, key: str) -> Item | None:
        """Return the member named `key`. If the name occurs twice, the last one counts."""
        return next((item for item in reversed(self.items) if item.key == key), None)


@dataclass
class Item:
    """A member of an object or an element of a list, with the offset of the comma after it."""

    key: str | None
    start: int
    node: Node
    comma: int | None = None


def parse(text: str) -> Node | None:
    """Return the root node, or None if the text has only white space and comments."""
    parser = _Parser(text)
    if not parser.peek():
        return None
    root = parser.value(0)
    if parser.peek():
        raise parser.error("there is text after the end")
    return root


class _Parser:
    def __init__(self, text: str) -> None:
        self._text = text
        self._at = 0
        self._content_end = 0

    def peek(self) -> str:
        """Skip white space and comments, and return the next character, or "" at the end."""
        while match := _TRIVIA.match(self._text, self._at):
            self._at = match.end()
            if match["comment"]:
                self._content_end = self._at
        return self._text[self._at : self._at + 1]

    def error(self, problem: str) -> ParseError:
        if self._text.startswith("/*", self._at):
            problem = "a comment is not closed"
        return ParseError(self._text, self._at, problem)

    def value(self, depth: int) -> Node:
        opener = self.peek()
        if opener in ("{", "["):
            return self._container(opener == "{", depth)
        match = _SCALAR.match(self._text, self._at)
        if match is None:
            raise self.error("a string is malformed" if opener == '"' else "a value is expected")
        self._advance(len(match[0]))
        return Node(match.start(), match.end(), json.loads(match[0], strict=False, parse_int=float))

    def _container(self, is_object: bool, depth: int) -> Node:
        if depth >= MAX_DEPTH:
            raise self.error(f"nesting is over the limit of {MAX_DEPTH} levels")
        start, closer = self._at, "}" if is_object else "]"
        self._advance(1)
        items: list[Item] = []
        while self.peek() != closer:
            if (items and items[-1].comma is None) or not self.peek():
                raise self.error(f"a comma or {closer} is expected")
            item_start, key = self._at, self._key() if is_object else None
            items.append(Item(key, item_start, self.value(depth + 1)))
            if self.peek() == ",":
                items[-1].comma = self._at
                self._advance(1)
        content_end = self._content_end
        self._advance(1)
        value = {i.key: i.node.value for i in items} if is_object else [i.node.value for i in items]
        return Node(start, self._at, value, items, content_end)

    def _key(self) -> str:
        if self.peek() != '"':
            raise self.error("a name in double quotes is expected")
        key: str = self.value(0).value
        if self.peek() != ":":
            raise self.error("a colon is expected")
        self._advance(1)
        return key

    def _advance(self, count: int) -> None:
        self._at = self._content_end = self._at + count
