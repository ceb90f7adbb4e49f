"""A command whose options end at the name of a script, even if that name starts with a dash."""

from __future__ import annotations

import os

import click


class ScriptCommand(click.Command):
    """Reads `-t.py` as the script if that file exists, and not as the option -t with a value."""

    allow_interspersed_args = False
    HAS_SEPARATOR = "has separator"  # in the context's `meta`: whether `--` has ended the options

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        before = args[: args.index("--")] if "--" in args else None
        ctx.meta[self.HAS_SEPARATOR] = before is not None and self._expects_script_after(before)
        for place, word in enumerate(args):
            is_script = word.startswith("-") and word.endswith(".py") and os.path.isfile(word)
            if is_script and self._expects_script_after(args[:place]):
                return super().parse_args(ctx, [*args[:place], "--", *args[place:]])
        return super().parse_args(ctx, args)

    def _expects_script_after(self, words: list[str]) -> bool:
        trial = click.Context(self, resilient_parsing=True)
        super().parse_args(trial, [*words, "script"])
        return "--" not in words and trial.params.get("command") == ("script",)
