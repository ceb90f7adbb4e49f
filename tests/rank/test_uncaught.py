"""Whether an error that is in flight may yet be caught."""

import contextlib
import sys

import pytest

from distdebug.rank.core import frames
from distdebug.rank.status import uncaught

PLAIN = "train()"


@pytest.mark.parametrize(
    ("clauses", "caller", "may_be_caught"),
    [
        ("finally: look()", PLAIN, False),
        ("except Exception: look(); raise", PLAIN, False),
        ("except Exception as error: look(); raise error", PLAIN, False),
        ("except Exception: look(); sys.exit(1)", PLAIN, False),
        ("finally: look()", "try: train()\nexcept (OSError, KeyboardInterrupt): pass", False),
        ("finally: look()", "try: train()\nexcept Exception: sys.exit('failed')", False),
        ("except ValueError: look()", PLAIN, True),
        ("except ValueError: look(); sys.exit(0)", PLAIN, True),
        ("except ValueError: look(); sys.exit()", PLAIN, True),
        ("except ValueError: look(); raise SystemExit", PLAIN, True),
        ("except ValueError:\n  look()\n  if not look: raise", PLAIN, True),
        ("except ValueError:\n  look()\n  if look: return\n  raise", PLAIN, True),
        ("finally: look()", "try: train()\nexcept: pass", True),
        ("finally: look()", "RETRY = (ValueError,)\ntry: train()\nexcept RETRY: pass", True),
        ("finally: look()", "match 1:\n case 1:\n  try: train()\n  except ValueError: pass", True),
        pytest.param(
            *("finally: look()", "try: train()\nexcept* ValueError: pass", True),
            marks=pytest.mark.skipif(sys.version_info < (3, 11), reason="has no except*"),
        ),
        ("finally: look()", "with contextlib.suppress(ValueError):\n  train()", True),
    ],
)
def test_may_be_caught(write, clauses, caller, may_be_caught):
    seen = []

    def look():
        stack = [f for f in frames.outward(sys._getframe()) if f.f_code.co_filename == path]
        seen.append(uncaught.may_be_caught(sys.exc_info()[1], stack))

    body = f"try: raise ValueError\n{clauses}".replace("\n", "\n    ")
    script = write(f"def train():\n    {body}\n{caller}\n")
    path = str(script.path)
    with contextlib.suppress(ValueError, SystemExit):
        names = {"sys": sys, "contextlib": contextlib, "look": look}
        exec(compile(script.path.read_text(), path, "exec"), names)
    assert seen == [may_be_caught]
