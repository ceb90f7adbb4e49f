"""Implements --cpu and --share-gpus, which remap the script's devices. Loaded only for those."""
