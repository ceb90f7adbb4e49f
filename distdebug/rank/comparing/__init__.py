"""Compares two recordings. This runs in the ranks' interpreter, since it needs torch."""
