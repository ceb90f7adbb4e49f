"""The processes of one run: how they connect, and how the launcher queries them."""
