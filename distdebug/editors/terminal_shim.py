"""Runs in an editor's terminal, and lends that terminal to `distdebug adapter` until it exits.

It needs only the standard library, since the terminal does not have the adapter's environment.
"""

import contextlib
import os
import signal
import socket
import sys


def main() -> None:
    folder, name = os.path.split(sys.argv[1])
    with socket.socket(socket.AF_UNIX) as adapter:
        try:
            os.chdir(folder)  # a socket's whole path may be too long to connect to
            adapter.connect(name)
            socket.send_fds(adapter, [b"\0"], [0, 1, 2])
        except OSError:
            sys.exit("distdebug: this debug session has ended; start another in the editor")
        signal.signal(signal.SIGINT, lambda *_: adapter.send(b"\3"))
        # Ctrl-Z would give the terminal back to the shell while the job still reads it.
        signal.signal(signal.SIGTSTP, signal.SIG_IGN)
        with contextlib.suppress(OSError):
            adapter.recv(1)


if __name__ == "__main__":
    main()
