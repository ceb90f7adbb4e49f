"""The launch.json edit, checked against a second parser."""

import json

import json5
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from distdebug.editors import vscode
from distdebug.editors.jsonc import ParseError, parse
from distdebug.editors.setup import RunSetup, StoredOption

FIRST = vscode.entries(
    RunSetup("train.py", False, ("a b", 'é"\\'), (StoredOption("-n", "DISTDEBUG_NPROC", "4"),))
)
SECOND = vscode.entries(
    RunSetup("pkg.train", True, (), (StoredOption("--port", "DISTDEBUG_PORT", "6000"),))
)

words = st.text('ab /*"\\,{}[]é日', max_size=6)
values = st.recursive(
    st.none() | st.booleans() | st.integers(-9, 9) | words,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(words, inner, max_size=2),
    max_leaves=4,
)
trivia = st.lists(
    st.sampled_from([" ", "\t", "\n", "\n  ", '/* ], "é" */', "// }, 日 \n"]), max_size=2
).map("".join)


def spell(draw, value):
    if not isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False)
    if isinstance(value, dict):
        items = [
            f"{json.dumps(k)}{draw(trivia)}:{draw(trivia)}{spell(draw, v)}"
            for k, v in value.items()
        ]
    else:
        items = [spell(draw, item) for item in value]
    text = ",".join(draw(trivia) + item + draw(trivia) for item in items)
    text += ("," if items and draw(st.booleans()) else "") + draw(trivia)
    return f"{{{text}}}" if isinstance(value, dict) else f"[{text}]"


@st.composite
def launch_files(draw, ours=()):
    content = draw(st.dictionaries(words, values, max_size=2))
    if ours or draw(st.booleans()):
        content["configurations"] = [*draw(st.lists(values, max_size=2)), *ours]
    text = (
        draw(st.sampled_from(["", "\ufeff"])) + draw(trivia) + spell(draw, content) + draw(trivia)
    )
    return text.replace("\n", draw(st.sampled_from(["\n", "\r\n"])))


def read(text):
    return json5.loads(text.lstrip("\ufeff"))


def keeps_every_character(old, new):
    remaining = iter(new)
    return all(character in remaining for character in old)


@given(launch_files())
def test_adding_keeps_every_byte_and_a_second_run_changes_nothing(text):
    edited = vscode.edit(text, FIRST)
    before = read(text) or {"version": "0.2.0"}
    assert read(edited) == {**before, "configurations": [*before.get("configurations", []), *FIRST]}
    assert keeps_every_character(text, edited)
    assert "\r\n" not in text or "\n" not in edited.replace("\r\n", "")
    assert vscode.edit(edited, FIRST) == edited


@settings(max_examples=40)
@given(launch_files(ours=FIRST))
def test_other_options_update_only_our_entries_however_they_are_spelled(text):
    edited = vscode.edit(text, SECOND)
    before = read(text)
    assert read(edited) == {**before, "configurations": [*before["configurations"][:-2], *SECOND]}


def test_what_the_user_added_inside_our_entry_stays():
    mine = '"justMyCode": false, // mine\n"cwd": "sub",\n"env": {"HF_HOME": "x", /* mine too */'
    mine += ' "DISTDEBUG_LOG": "y",'
    text = (
        vscode.edit("", FIRST).replace('"cwd": "${workspaceFolder}",', "").replace('"env": {', mine)
    )
    edited = vscode.edit(text, SECOND)
    assert mine in edited
    own = {"HF_HOME": "x", "DISTDEBUG_LOG": "y"}
    assert read(edited)["configurations"][0]["env"] == {**own, **SECOND[0]["env"]}


@pytest.mark.parametrize("text", ["", "\ufeff", " \n", "// only a comment", "{}"])
def test_an_empty_file_works(text):
    edited = vscode.edit(text, FIRST)
    assert read(edited) == {"version": "0.2.0", "configurations": FIRST}
    assert keeps_every_character(text, edited)


def test_new_text_follows_the_files_indentation():
    edited = vscode.edit('{\n\t"configurations": [\n\t\t{"name": "mine"}\n\t]\n}\n', FIRST)
    assert '\t\t{"name": "mine"},\n\t\t{\n\t\t\t"name": "distdebug: launch",\n' in edited
    assert edited.endswith("\t\t}\n\t]\n}\n")


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ('{\r\n"a": 1\r\n"b": 2}', "line 3: a comma or } is expected"),
        ("{\n/* open", "line 2: a comment is not closed"),
        ("{a: 1}", "line 1: a name in double quotes"),
        ('{"a": "\\x"}', "line 1: a string is malformed"),
        ("{}\n{}", "line 2: there is text after the end"),
        ("[]", "line 1: the file must be an object"),
        ('{\n"configurations": null}', 'line 2: "configurations" must be a list'),
        ("[" * 5000, "line 1: nesting is over the limit"),
    ],
)
def test_a_file_that_does_not_parse_names_the_line(text, problem):
    with pytest.raises(ParseError, match=problem):
        vscode.edit(text, FIRST)


@settings(max_examples=500)
@given(st.text('{}[],:"1a/*\n \\', max_size=12))
def test_whatever_we_accept_the_second_parser_reads_the_same(text):
    try:
        root = parse(text)
    except ParseError:
        return
    assert root is None or root.value == read(text)
