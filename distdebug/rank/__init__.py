"""Runs inside the user's process. A fault here must never change the program's result."""
