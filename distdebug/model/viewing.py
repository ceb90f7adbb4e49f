"""What PyCharm's data viewer asks to see of an array."""

from typing import NamedTuple

ARRAY = "ARRAY"  # the classic viewer's XML
# The table viewer's commands, by PyCharm's names: shape and types, rows as HTML, rows as CSV.
TABLE_INFO, TABLE_HTML, TABLE_CSV = TABLE_COMMANDS = ("DF_INFO", "SLICE", "SLICE_CSV")


class Viewing(NamedTuple):
    """One window onto an array, and the form in which it is wanted."""

    form: str
    name: str  # the expression as the viewer gave it
    row: int = 0
    column: int = 0
    rows: int = -1  # a negative count asks for all that remain
    columns: int = -1
    format: str = ""  # one conversion for the % operator, or empty for the default
