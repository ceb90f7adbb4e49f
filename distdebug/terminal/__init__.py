"""The terminal debugger: a DAP client of the launcher, like any editor."""
