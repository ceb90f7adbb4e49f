"""One record for each kind of message on the private channels. model/wire.py frames them.

A record with no fields is an empty tuple, which is false: test for a message with `is None`.
"""
