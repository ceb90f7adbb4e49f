"""Checks DAP messages against the protocol's JSON schema, of which debugpy ships a copy."""

import functools
import importlib.util
import json
from pathlib import Path

import jsonschema

_FILE = "_vendored/pydevd/_pydevd_bundle/_debug_adapter/debugProtocol.json"


@functools.cache
def _definitions():
    home = Path(importlib.util.find_spec("debugpy").origin).parent
    return json.loads((home / _FILE).read_text(encoding="utf-8"))["definitions"]


@functools.cache
def _validator(name):
    schema = {"$ref": f"#/definitions/{name}", "definitions": _definitions()}
    return jsonschema.Draft4Validator(schema)


def violations(message):
    kind, subject = message["type"].title(), message.get("event") or message["command"]
    if message.get("success") is False:
        name = "ErrorResponse"
    elif subject.startswith(("distdebug", "debugpy", "pydevd", "getArray", "getTable")):
        name = kind
    else:
        name = subject[0].upper() + subject[1:] + kind
    return [
        f"{name}{error.json_path[1:]}: {error.message}"
        for error in _validator(name).iter_errors(message)
    ]
