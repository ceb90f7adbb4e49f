"""The one writer to the terminal."""
