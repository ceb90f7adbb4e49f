"""Writes PyCharm's run configurations: a Python one for the Debug button, and Attach to DAP."""

from __future__ import annotations

import contextlib
import glob
import os
import re
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from distdebug.editors import files
from distdebug.editors.setup import RunSetup
from distdebug.model.addresses import LOOPBACK
from distdebug.model.errors import UsageError
from distdebug.model.spec import EDITOR_RANKS_VARIABLE

RUN_FILE = ".run/distdebug.run.xml"
ATTACH_FILE = ".run/distdebug-attach.run.xml"
_PROJECT = "$PROJECT_DIR$"
_NOT_IN_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def write(setup: RunSetup, force: bool) -> list[str]:
    wanted = {RUN_FILE: _run_configuration(setup), ATTACH_FILE: _attach_configuration(setup)}
    if not force:
        files.refuse_if_edited(wanted)
    return [
        *files.write_all(wanted),
        'in PyCharm, choose the configuration "distdebug" and press Debug',
    ]


def quote(word: str) -> str:
    """Quote an argument for PyCharm's parameters field.

    PyCharm splits at spaces outside double quotes, and a backslash escapes nothing but a quote.
    """
    if word and not re.search(r"""[\s"']""", word):
        return word
    body = word.rstrip("\\")  # trailing backslashes would escape the closing quote
    return '"' + body.replace('"', '\\"') + '"' + word[len(body) :]


def _parameters(setup: RunSetup) -> str:
    words = ["exec" if setup.command else "run"]
    for option in setup.options:
        words += [option.flag] if option.value is None else [option.flag, option.value]
    if setup.command:
        return " ".join(map(quote, [*words, "--", *setup.command]))
    words += ["-m"] if setup.is_module else []
    target = setup.target
    if target and target.startswith("-"):  # `run` would take it for an option
        words, target = ([*words, "--"], target) if setup.is_module else (words, f"./{target}")
    target = quote(target) if target else '"$FilePath$"'
    return " ".join([*map(quote, words), target, *map(quote, setup.args)])


def _run_configuration(setup: RunSetup) -> str:
    configuration = _configuration(
        "distdebug", type="PythonConfigurationType", factoryName="Python"
    )
    SubElement(configuration, "module", name=_module_name())
    _add_options(configuration, INTERPRETER_OPTIONS="", PARENT_ENVS="true")
    variables = SubElement(configuration, "envs")
    SubElement(variables, "env", name="PYTHONUNBUFFERED", value="1")
    # Not --debug-rank, with which the Run button would wait for a debugger too.
    SubElement(variables, "env", name=EDITOR_RANKS_VARIABLE, value="all")
    _add_options(
        configuration,
        SDK_HOME="",
        WORKING_DIRECTORY=_PROJECT,
        IS_MODULE_SDK="true",
        ADD_CONTENT_ROOTS="true",
        ADD_SOURCE_ROOTS="true",
        SCRIPT_NAME="distdebug",
        PARAMETERS=_parameters(setup),
        SHOW_COMMAND_LINE="false",
        EMULATE_TERMINAL="false",
        MODULE_MODE="true",
        REDIRECT_INPUT="false",
        INPUT_FILE="",
    )
    return _document(configuration)


def _attach_configuration(setup: RunSetup) -> str:
    configuration = _configuration("distdebug attach", type="PythonDapAttachConfiguration")
    address = f"{LOOPBACK}:{setup.port}"
    _add_options(configuration, localRoot=_PROJECT, remoteAddress=address, remoteRoot=_PROJECT)
    return _document(configuration)


def _configuration(name: str, **kind: str) -> Element:
    return Element("configuration", {"default": "false", "name": name, **kind})


def _add_options(configuration: Element, **values: str) -> None:
    for name, value in values.items():
        SubElement(configuration, "option", name=name, value=value)


def _document(configuration: Element) -> str:
    SubElement(configuration, "method", v="2")
    root = Element("component", name="ProjectRunConfigurationManager")
    root.append(configuration)
    ElementTree.indent(root)
    text = ElementTree.tostring(root, encoding="unicode") + "\n"
    if found := _NOT_IN_XML.search(text):
        raise UsageError(
            f"XML cannot hold the character {found[0]!r}; take it out of the arguments"
        )
    return files.stamped(text, "<!-- {} -->")


def _module_name() -> str:
    """Return the name of the PyCharm module whose root is this folder, as far as .idea tells."""
    folder = os.path.basename(os.getcwd())
    paths = sorted(glob.glob(".idea/*.iml"))
    with contextlib.suppress(OSError, ElementTree.ParseError):
        listed = [
            m.get("filepath", "") for m in ElementTree.parse(".idea/modules.xml").iter("module")
        ]
        paths = [
            path for path in listed if os.path.dirname(path) in (_PROJECT, f"{_PROJECT}/.idea")
        ] or paths
    names = [os.path.splitext(os.path.basename(path))[0] for path in paths]
    return folder if folder in names or not names else names[0]
