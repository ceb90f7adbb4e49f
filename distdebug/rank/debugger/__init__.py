"""Starts debugpy or PyCharm's pydevd in the rank, and stops threads in it."""
