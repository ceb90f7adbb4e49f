"""What a rank knows of its GPU: its streams, and the NCCL operations that they hold."""
