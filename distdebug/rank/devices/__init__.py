"""--cpu and --share-gpus: give a script other devices than it names. Loaded only for those."""
