"""Runs code in the ranks' frames: console commands, `compare`, and `Across ranks`."""
