"""Marks for tests of what old versions lack. scripts/matrix runs those versions."""

import importlib.metadata
import re

import pytest


def version_of(package):
    return tuple(map(int, re.findall(r"\d+", importlib.metadata.version(package))[:3]))


def needs_torch(*version, reason):
    return pytest.mark.skipif(version_of("torch") < version, reason=f"older torch {reason}")


NEEDS_RECORDER = needs_torch(2, 10, reason="keeps no record of gloo's collectives")
HAS_RECORDER = version_of("torch") >= (2, 10)
