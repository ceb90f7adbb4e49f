"""This machine: ports, GPUs, memory, and the private folder of running jobs."""
