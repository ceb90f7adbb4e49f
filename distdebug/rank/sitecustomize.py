"""The hook through which distdebug follows Python processes that it does not start.

A link to this file is alone in a folder on PYTHONPATH, so Python runs it at start-up: in every
process under `distdebug exec`, and in the children that multiprocessing spawns under `run`.

- A process whose launcher has given it a rank starts again from boot.py.
- In any other, nothing of distdebug's is loaded until it imports torch or starts a child.

Most such processes are no ranks, so this file imports nothing that Python has not loaded already.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType

_TRIGGERS = ("torch", "multiprocessing.spawn", "multiprocessing.popen_fork")


class _Finder:
    """A sys.meta_path entry that loads distdebug when it is first needed."""

    def __init__(self, package: str) -> None:
        self._package = package
        self._awaited = set(_TRIGGERS)

    def find_spec(
        self, name: str, path: object = None, target: object = None
    ) -> "ModuleSpec | None":
        if name != "distdebug" and name not in self._awaited:
            return None
        self._awaited.discard(name)
        import importlib.util

        if name == "distdebug":  # the launcher's own copy, whatever this environment has
            start = os.path.join(self._package, "__init__.py")
            return importlib.util.spec_from_file_location(name, start)
        from distdebug.rank.core import import_hook

        import_hook.after_import(name, _follow)
        return importlib.util.find_spec(name)


def _follow(module: "ModuleType") -> None:
    try:
        from distdebug.rank.agent import children

        children.follow_after(module)
    except Exception as error:
        print(f"distdebug: warning: cannot follow this process ({error!r})", file=sys.stderr)


def _has_new_rank_variables() -> bool:
    inherited = os.environ.get("_DISTDEBUG_INHERITED")
    pairs = (pair.partition("=") for pair in (inherited or "").split(","))
    return not inherited or any(os.environ.get(name, "") != value for name, _, value in pairs)


def _restart_if_rank() -> None:
    """Run the same command under boot.py, which can report how the script ends."""
    path = sys.path[:]
    import distdebug

    distdebug._put_standard_library_first()
    try:
        from distdebug.model import rank_variables

        is_given = rank_variables.gives_new_rank(os.environ)
        os.environ[rank_variables.INHERITED_VARIABLE] = rank_variables.as_inherited(os.environ)
        if not is_given:
            return
        from distdebug.model import paths, python_command
    finally:
        sys.path[:] = path
    words = python_command.with_boot(["python", *sys.orig_argv[1:]])
    if words is None:
        return
    program = words[words.index(paths.BOOT_FILE) + 1 :]
    name = program[1] if program[0] == "-m" else program[0]
    # `python -c` is usually a launch script's question, such as whether a package is installed.
    can_run = program[0] == "-m" or os.path.exists(name)  # else Python says what is wrong
    if can_run and not python_command.is_launcher(name):
        env = {**os.environ, "_DISTDEBUG_FOUND": "1"}
        os.execve(sys.executable, [sys.executable, *words[1:]], env)


def _begin() -> None:
    # boot.py is about to run if one of these is set, and loads distdebug by itself.
    booting = {f"_DISTDEBUG_{name}" for name in ("FOUND", "CHANNEL", "FORK", "JOIN")}
    is_child = "_DISTDEBUG_CHILD" in os.environ
    if booting & os.environ.keys() or not (is_child or "_DISTDEBUG_COMMAND" in os.environ):
        return
    sys.meta_path.insert(0, _Finder(os.path.dirname(os.path.dirname(os.readlink(__file__)))))
    if not is_child and _has_new_rank_variables():
        _restart_if_rank()


if __name__ == "sitecustomize":
    sys.path[:] = [folder for folder in sys.path if folder != os.path.dirname(__file__)]
    try:
        if sys.version_info >= (3, 10):  # noqa: UP036 (a command can start any Python)
            _begin()
    except Exception as fault:
        print(f"distdebug: warning: cannot follow this process ({fault!r})", file=sys.stderr)
    # Run the user's own sitecustomize. If there is none, Python ignores the ImportError.
    del sys.modules[__name__]
    __import__(__name__)
