"""Access to this machine: ports, GPUs, memory, the keyboard, source files and running jobs."""
