"""The file descriptors of the standard streams."""

STDIN = 0
STDOUT = 1
STDERR = 2
