"""Speaks pydevd's protocol to PyCharm, and DAP to the session."""
