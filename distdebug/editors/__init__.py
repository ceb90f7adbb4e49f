"""Writes VS Code's and PyCharm's configurations."""
