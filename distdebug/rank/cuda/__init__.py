"""Follows the rank's CUDA streams and graph captures, and what the host waits for."""
