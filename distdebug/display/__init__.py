"""Writes everything that the user sees in the terminal."""
