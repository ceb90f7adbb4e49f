"""`python -m distdebug`, and the `distdebug` command."""

import os
import sys

from distdebug import _put_standard_library_first


def main() -> None:
    _put_standard_library_first()
    try:
        if "pydevd" in sys.modules and sys.argv[1:2] in (["run"], ["exec"]):
            from distdebug.frontends import outer_debugger

            outer_debugger.keep_away()
        from distdebug.cli import main as command_line

        command_line.main()
    except KeyboardInterrupt:  # while the command is still loading
        sys.exit(130)


if __name__ == "__main__":
    # -m puts the working folder first, where a user's queue.py would shadow the standard one.
    if sys.path[0] == os.getcwd():
        sys.path.append(sys.path.pop(0))
    main()
