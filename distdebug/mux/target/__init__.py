"""The session's view of the debugged ranks: links, threads, ids and breakpoints."""
