"""Makes a process a rank: connects it to the launcher, starts it up and reports its end."""
