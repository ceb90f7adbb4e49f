"""The two streams that ranks write to, by their descriptors."""

STDIN = 0
STDOUT = 1
STDERR = 2
