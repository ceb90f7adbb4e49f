"""The rules of lock-step, as a state machine with no I/O and no clock."""
