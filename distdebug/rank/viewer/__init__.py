"""PyCharm's View as Array: a window onto a tensor, in the forms that the IDE parses."""
