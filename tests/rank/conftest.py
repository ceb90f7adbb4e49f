import pytest


@pytest.fixture
def at_prompt(run, typed):
    """Run a job to its end under --terminal, with these commands."""

    def at_prompt(commands, *args, **options):
        return run("--terminal", *args, stdin=typed(*commands), **options)

    return at_prompt
