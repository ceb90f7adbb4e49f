"""The job's processes: environment, spawning, output, blame and teardown."""
