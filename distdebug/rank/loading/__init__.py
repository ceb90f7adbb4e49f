"""Loads the script as python would, and preloads its libraries for fast reruns."""
