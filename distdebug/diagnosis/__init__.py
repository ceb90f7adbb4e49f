"""Snapshots in; who waits for whom out. No I/O."""
