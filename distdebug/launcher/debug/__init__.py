"""Connects an editor or the prompt to the ranks, and holds ranks until that client is ready."""
