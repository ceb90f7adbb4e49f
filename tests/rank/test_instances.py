"""The search for a class's objects keeps nothing alive."""

import subprocess
import sys

PROGRAM = """
import gc, weakref
from distdebug.rank.modules import paths
class Activation: pass
gc.disable()
gc.collect()
activation = Activation()
reference = weakref.ref(activation)
assert paths.instances(Activation) == [activation]
del activation
print(reference())
"""


def test_the_search_leaves_no_cycle_that_holds_the_scripts_objects():
    assert subprocess.check_output([sys.executable, "-c", PROGRAM], text=True) == "None\n"
