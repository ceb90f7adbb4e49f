"""Writes distdebug's two entries in launch.json, and the shim that the launch entry starts."""

from __future__ import annotations

import json
from importlib import resources
from typing import Any

from distdebug.editors import files
from distdebug.editors.jsonc import ParseError
from distdebug.editors.jsonc_edit import Document, Path
from distdebug.editors.setup import RunSetup
from distdebug.model.addresses import LOOPBACK
from distdebug.model.errors import UsageError
from distdebug.model.spec import is_option_variable

LAUNCH_FILE = ".vscode/launch.json"
SHIM_FILE = ".vscode/distdebug_adapter.py"
LAUNCH_NAME = "distdebug: launch"
ATTACH_NAME = "distdebug: attach"

# When `init` updates an entry, it removes these keys and options' variables if they are stale.
# Other keys that the user has added stay.
_WHAT_TO_RUN = ("program", "module", "args")
_ONLY_A_DEFAULT = ("cwd", "console")  # written only if missing, so the user's values stay

Entry = dict[str, Any]


def write(setup: RunSetup, force: bool) -> list[str]:
    shim_source = resources.files("distdebug.editors").joinpath("vscode_shim.py").read_text()
    shim = {SHIM_FILE: files.stamped(shim_source, "# {}")}
    if not force:
        files.refuse_if_edited(shim)
    try:
        text = edit(files.read(LAUNCH_FILE) or "", entries(setup))
    except ParseError as error:
        files.write_all(shim)  # so that the printed entries work once they are pasted
        raise UsageError(
            f"{LAUNCH_FILE} was left as it is, since it does not parse at {error}; "
            'correct that and run this again, or add these entries to "configurations"',
            details=",\n".join(json.dumps(entry, indent=4) for entry in entries(setup)),
        ) from None
    lines = files.write_all({**shim, LAUNCH_FILE: text})
    return [*lines, f'in VS Code, choose "{LAUNCH_NAME}" under Run and Debug, and press F5']


def entries(setup: RunSetup) -> list[Entry]:
    launch: Entry = {"name": LAUNCH_NAME, "type": "debugpy", "request": "launch"}
    launch["debugAdapterPath"] = f"${{workspaceFolder}}/{SHIM_FILE}"
    if setup.is_module or setup.command:
        launch["module"] = "distdebug" if setup.command else setup.target
    else:
        launch["program"] = f"${{workspaceFolder}}/{setup.target}" if setup.target else "${file}"
    launch["args"] = ["exec", "--", *setup.command] if setup.command else list(setup.args)
    launch["cwd"] = "${workspaceFolder}"
    launch["console"] = "internalConsole"  # else VS Code shows an empty terminal
    launch["env"] = {"DISTDEBUG_DEBUG_RANK": "all"} | {
        option.variable: "1" if option.value is None else option.value for option in setup.options
    }
    attach: Entry = {"name": ATTACH_NAME, "type": "debugpy", "request": "attach"}
    attach["connect"] = {"host": LOOPBACK, "port": setup.port}
    return [launch, attach]


def edit(text: str, wanted: list[Entry]) -> str:
    """Return the text of launch.json with the wanted entries added, or updated by name."""
    document = Document(text)
    root = document.node(())
    if not isinstance(root.value, dict):
        raise ParseError(text, root.start, "the file must be an object, in { }")
    if not root.items:
        document.set((), "version", "0.2.0")
    if "configurations" not in root.value:
        document.set((), "configurations", [])
    elif not isinstance(root.value["configurations"], list):
        start = document.node(("configurations",)).start
        raise ParseError(text, start, '"configurations" must be a list, in [ ]')
    for entry in wanted:
        existing = document.node(("configurations",)).value
        names = [other.get("name") if isinstance(other, dict) else None for other in existing]
        if entry["name"] in names:
            _update(document, ("configurations", names.index(entry["name"])), entry)
        else:
            document.append(("configurations",), entry)
    return document.text


def _update(document: Document, path: Path, entry: Entry) -> None:
    current = document.node(path).value
    for key, value in entry.items():
        if isinstance(value, dict) and isinstance(current.get(key), dict):
            for name in current[key]:
                if is_option_variable(name) and name not in value:
                    document.remove((*path, key), name)
            for name in value:
                if name != "host" or name not in current[key]:
                    document.set((*path, key), name, value[name])
        elif key not in _ONLY_A_DEFAULT or key not in current:
            document.set(path, key, value)
    for key in _WHAT_TO_RUN:
        if key not in entry:
            document.remove(path, key)
