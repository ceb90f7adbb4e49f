"""A job from start to end: who starts its ranks, its runs and reruns, and its last report."""
