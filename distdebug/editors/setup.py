"""The run that an editor's configuration should start."""

from __future__ import annotations

from dataclasses import dataclass

from distdebug.model.spec import DEFAULT_PORT


@dataclass(frozen=True)
class StoredOption:
    flag: str
    variable: str
    value: str | None  # None for a switch


@dataclass(frozen=True)
class RunSetup:
    target: str | None  # None for the file that is open in the editor
    is_module: bool
    args: tuple[str, ...]
    options: tuple[StoredOption, ...]

    @property
    def port(self) -> int:
        given = next((option.value for option in self.options if option.flag == "--port"), None)
        return int(given or 0) or DEFAULT_PORT
