"""Watches one run for exits, hangs and mismatched collectives."""
