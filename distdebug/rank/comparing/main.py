"""The comparison's process: takes two recordings' folders, and prints a message a line."""

from __future__ import annotations

import importlib
import signal
import sys

from distdebug.model import wire
from distdebug.model.errors import UsageError
from distdebug.model.measurements import Progress, Refused
from distdebug.model.recording import Unusable
from distdebug.model.streams import STDOUT
from distdebug.model.writing import write_all
from distdebug.rank.comparing.comparison import Comparison
from distdebug.rank.comparing.recordings import Recordings


def main(reference: str, job: str) -> None:
    def tell(message: wire.Message) -> None:
        write_all(STDOUT, wire.pack(message))

    # End quietly when the launcher is interrupted, or has gone.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    try:
        recordings = Recordings(reference, job)
        # Most tensors are small, and on a busy machine more threads only wait for each other.
        importlib.import_module("torch").set_num_threads(1)
        for done, measurement in enumerate(Comparison(recordings).measurements(), 1):
            tell(measurement)
            tell(Progress(done, len(recordings.keys)))
        tell(recordings.summary())
    except (UsageError, Unusable) as error:
        tell(Refused(str(error), isinstance(error, UsageError)))
    except ImportError as error:
        tell(
            Refused(
                f"{sys.executable} cannot compare ({error}); name one that has torch with --python",
                True,
            )
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
