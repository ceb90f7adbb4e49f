"""Records that the launcher and the ranks share. Standard library only."""
