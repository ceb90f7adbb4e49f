"""--record: writes the tensors of a few steps, for `distdebug diff`."""
