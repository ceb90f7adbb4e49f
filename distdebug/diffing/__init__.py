"""`distdebug diff`: records a reference and the job, and has the recordings compared."""
