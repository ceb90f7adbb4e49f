"""`python -m distdebug`."""

import os
import sys

if __name__ == "__main__":
    # -m puts the working folder first, where a user's queue.py would shadow the standard one.
    if sys.path[0] == os.getcwd():
        sys.path.append(sys.path.pop(0))
    from distdebug.cli.main import main

    main()
