"""The two streams that ranks write to, by their descriptors."""

STDOUT = 1
STDERR = 2
