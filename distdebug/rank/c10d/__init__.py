"""Follows torch.distributed: its groups, calls, timeouts, store and flight recorders."""
