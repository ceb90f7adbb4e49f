"""The command line: parse, call, exit. Heavy imports stay inside the commands."""
