"""Describes the run that an editor's configuration should start."""

from __future__ import annotations

from dataclasses import dataclass

from distdebug.model.spec import DEFAULT_PORT


@dataclass(frozen=True)
class StoredOption:
    """An option of `run` to save: as a flag for PyCharm, or as a variable for VS Code."""

    flag: str
    variable: str
    value: str | None  # None for a switch


@dataclass(frozen=True)
class RunSetup:
    """The script or module, the arguments and the options that were given to `init`."""

    target: str | None  # None for the file that is open in the editor
    is_module: bool
    args: tuple[str, ...]
    options: tuple[StoredOption, ...]
    command: tuple[str, ...] = ()  # for `exec`, in place of the script and its arguments

    @property
    def port(self) -> int:
        given = next((option.value for option in self.options if option.flag == "--port"), None)
        return int(given or 0) or DEFAULT_PORT
