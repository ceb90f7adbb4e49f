"""One debug session over many ranks: ids, breakpoints and stops. Spawns nothing."""
