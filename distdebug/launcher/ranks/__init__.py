"""The processes of one run: how they connect, and the questions that they are asked."""
