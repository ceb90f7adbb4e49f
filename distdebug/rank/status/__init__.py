"""Tells the launcher where a rank is, what it waits for, and how it crashed."""
