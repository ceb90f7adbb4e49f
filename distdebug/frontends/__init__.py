"""Serves an editor whose own debugger runs the launcher, as a DAP client of the session."""
