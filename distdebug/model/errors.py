"""Errors that the user can act on."""


class UsageError(Exception):
    """Wrong use. The message is one line that says what to do; the exit code is 2."""

    def __init__(self, message: str, details: str = "") -> None:
        super().__init__(message)
        self.details = details  # text for the user to copy, printed on stdout
