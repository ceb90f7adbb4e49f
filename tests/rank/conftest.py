import pytest


@pytest.fixture
def at_prompt(run, tmp_path):
    """Run a job to its end under --terminal, with these commands."""

    def at_prompt(commands, *args, **options):
        (tmp_path / "commands").write_text("".join(f"{command}\n" for command in commands))
        with open(tmp_path / "commands") as typed:
            return run("--terminal", *args, stdin=typed, **options)

    return at_prompt
