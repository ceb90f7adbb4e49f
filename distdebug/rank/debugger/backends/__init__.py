"""The debuggers that a rank can run. Their private names are used nowhere else."""
