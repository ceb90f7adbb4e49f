"""Times the start and exit of an interpreter that does nothing."""

import json
import statistics
import subprocess
import sys
import timeit

times = timeit.repeat(lambda: subprocess.run([sys.executable, "-c", ""]), number=1, repeat=100)
print(json.dumps({"start": statistics.median(times)}))
