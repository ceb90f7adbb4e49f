"""Describes, digests, draws and gathers tensors, plain or distributed."""
