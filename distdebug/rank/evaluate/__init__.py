"""Runs the debugger's expressions without communicating, waiting or changing the job."""
