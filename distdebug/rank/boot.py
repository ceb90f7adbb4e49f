"""A rank's entry point: `python boot.py (SCRIPT | -m MODULE | -c CODE) [ARGS]...`.

This file is run by path and loads distdebug by path. So it works in an interpreter that lacks
distdebug, and exposes none of the launcher's other packages to that interpreter.
"""

import sys

if __name__ == "__main__":
    modules_before = frozenset(sys.modules)
    if not getattr(sys.flags, "safe_path", False):
        del sys.path[0]
    import importlib.util
    import os

    if sys.version_info < (3, 10):  # noqa: UP036 (--python can name any interpreter)
        sys.exit("distdebug needs Python 3.10 or later in the ranks; choose another --python")
    installed = importlib.util.find_spec("distdebug") is not None
    package = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
    spec = importlib.util.spec_from_file_location("distdebug", os.path.join(package, "__init__.py"))
    assert spec and spec.loader
    sys.modules["distdebug"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["distdebug"])
    vars(sys.modules["distdebug"])["_modules_before"] = modules_before

    scripts_path = sys.path[:]
    sys.modules["distdebug"]._put_standard_library_first()
    from distdebug.rank.main import main

    sys.path[:] = scripts_path
    main(sys.argv[1:], installed)
