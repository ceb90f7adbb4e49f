"""Asks for arrays and reads the answers, as PyCharm's data viewer does."""

import json
from urllib.parse import unquote_plus
from xml.etree import ElementTree


def parse(xml):
    """The `array` element's attributes, and the cells' text by row."""
    root, rows = ElementTree.fromstring(xml), []
    for element in root:
        if element.tag == "row":
            rows.append([])
        elif element.tag == "var":
            rows[-1].append(unquote_plus(element.get("value")))
    if (data := root.find("arraydata")) is not None:
        assert list(map(len, rows)) == [int(data.get("cols"))] * int(data.get("rows"))
    return {key: unquote_plus(value) for key, value in root[0].items()}, rows


def array(editor, rank, name, *window, pattern="%"):
    place = dict(zip(["rowOffset", "colOffset", "rows", "cols"], window, strict=False))
    frame = editor.stack(rank)[0]["id"]
    body = editor.request("getArray", frameId=frame, variableName=name, format=pattern, **place)
    return parse(body["result"])


def table(editor, rank, name, kind, **parameters):
    arguments = {"command": name, "commandType": kind, "parametersJson": json.dumps(parameters)}
    return editor.request("getTable", frameId=editor.stack(rank)[0]["id"], **arguments)["result"]
