"""Explains hangs and differences between ranks from what the ranks report. It does no I/O."""
