"""--check-collectives, --check-nan and --check-replicas, as far as they run in a rank."""
