"""Where the rank is in its model: module paths, steps and calls."""
