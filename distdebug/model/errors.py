"""Errors that the user can act on."""


class UsageError(Exception):
    """Wrong use. The message is one line that says what to do; the exit code is 2."""
