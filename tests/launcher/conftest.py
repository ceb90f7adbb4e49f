"""`serve`, with the test as its ranks' launcher."""

import pytest


@pytest.fixture
def serve(start):
    def serve(size, *options, **settings):
        job = start("serve", "--world-size", size, "--job-file", "job", *options, **settings)
        job.expect("to join on")
        return job

    return serve


@pytest.fixture
def join(start):
    def join(script, rank, size=2, file="job", **env):
        place = {"RANK": str(rank), "LOCAL_RANK": "0", "WORLD_SIZE": str(size)}
        return start("join", "--job-file", file, script, env={**place, **env})

    return join


@pytest.fixture
def pair(join):
    return lambda script, **env: [join(script, r, GLOO_SOCKET_IFNAME="lo", **env) for r in range(2)]
