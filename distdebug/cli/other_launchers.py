"""Accepts the one-machine flags of torchrun and `colossalai run`, and refuses the rest by name."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import click

from distdebug.model.errors import UsageError
from distdebug.model.ranks import as_count

_ONE_MACHINE = "`run` starts ranks on this machine only (for several, see `distdebug serve`)"


def _is_local(hosts: str) -> bool:
    from distdebug.model.addresses import is_this_machine

    return all(is_this_machine(host.strip().strip("[]")) for host in hosts.split(","))


def _never(value: str) -> bool:
    return False


# For each flag: a test for the values that distdebug can honour, and why it refuses the others.
LIMITED: dict[str, tuple[Callable[[str], bool], str]] = {
    "nnodes": (lambda value: value in ("1", "1:1"), _ONE_MACHINE),
    "num-nodes": (lambda value: value in ("1", "-1"), _ONE_MACHINE),
    "node-rank": (lambda value: value == "0", _ONE_MACHINE),
    "master-addr": (_is_local, _ONE_MACHINE),
    "local-addr": (_is_local, _ONE_MACHINE),
    "host": (_is_local, _ONE_MACHINE),
    "hostfile": (_never, _ONE_MACHINE),
    "include": (_never, _ONE_MACHINE),
    "exclude": (_never, _ONE_MACHINE),
    "rdzv-backend": (lambda value: value in ("c10d", "static"), "rank 0 hosts the store"),
    "max-restarts": (
        lambda value: value == "0",
        "distdebug reports a failure and does not restart",
    ),
    "redirects": (lambda value: value == "0", "--log-dir and --show-ranks do that job"),
    "extra-launch-args": (_never, "its flags can be given directly"),
    "logs-specs": (_never, "--log-dir keeps the logs"),
    "event-log-handler": (lambda value: value == "null", "there is no elastic agent"),
    "duplicate-stdout-filters": (_never, "--log-dir keeps all output"),
    "duplicate-stderr-filters": (_never, "--log-dir keeps all output"),
    "numa-binding": (_never, "ranks are not bound to CPUs"),
    "signals-to-handle": (
        lambda value: set(value.split(",")) == {"SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT"},
        "SIGINT, SIGTERM, SIGHUP and SIGQUIT always end the job",
    ),
    "print-completion": (_never, "it is for torchrun's own command line"),
}
REFUSED_SWITCHES = {
    "no-python": "ranks must be Python programs",
    "virtual-local-rank": "LOCAL_RANK is always the true one",
}
# These steer torchrun's agent or ssh, or ask for what distdebug always does.
_WITHOUT_EFFECT = (
    "monitor-interval",
    "start-method",
    "rdzv-conf",
    "exit-barrier-timeout",
    "ssh-port",
    "tee",
    "log-line-prefix-template",
)
_SWITCHES_WITHOUT_EFFECT = ("standalone", "run-path", "use-env")
_HONOURED = ("rdzv-endpoint", "rdzv-id", "role", "local-ranks-filter", "master-port")
_SHORT = {"host": ["-H", "-host"], "redirects": ["-r"], "tee": ["-t"], "nnodes": ["--nnode"]}


def _hidden(flag: str, **settings: Any) -> click.Option:
    name = flag.replace("-", "_")
    spellings = dict.fromkeys([f"--{flag}", f"--{name}", *_SHORT.get(flag, [])])
    return click.Option([*spellings, name], hidden=True, **settings)


OPTIONS = [
    *(_hidden(flag, envvar=f"DISTDEBUG_{flag.upper().replace('-', '_')}") for flag in _HONOURED),
    *(_hidden(flag) for flag in (*LIMITED, *_WITHOUT_EFFECT)),
    *(_hidden(flag, is_flag=True) for flag in (*REFUSED_SWITCHES, *_SWITCHES_WITHOUT_EFFECT)),
    click.Option(["--nproc", "short_nproc"], hidden=True),  # torchrun takes abbreviations
]


def check(values: dict[str, Any]) -> None:
    """Raise UsageError for a flag of another launcher that cannot be honoured."""
    for flag, (can_honour, reason) in LIMITED.items():
        value = values.get(flag.replace("-", "_"))
        if value is not None and not can_honour(value):
            raise UsageError(f"{_both(flag)} {value} cannot be honoured: {reason}; leave it out")
    for flag, reason in REFUSED_SWITCHES.items():
        if values.get(flag.replace("-", "_")):
            raise UsageError(f"{_both(flag)} cannot be honoured: {reason}; leave it out")


def store_port(values: dict[str, Any]) -> int | None:
    """Return the port from --master-port or --rdzv-endpoint, or None to pick a free one."""
    flag, port = "--master-port", values.get("master_port")
    if endpoint := values.get("rdzv_endpoint"):
        host, colon, endpoint_port = endpoint.rpartition(":")
        if not colon or endpoint.endswith("]"):
            host, endpoint_port = endpoint, None
        if not _is_local(host):
            raise UsageError(
                f"{_both('rdzv-endpoint')} {endpoint} cannot be honoured: "
                f"{_ONE_MACHINE}; leave it out"
            )
        if port is None:
            flag, port = "--rdzv-endpoint", endpoint_port
    if port is None:
        return None
    if as_count(port) not in range(65536):
        raise UsageError(f"{flag} needs a port from 0 to 65535, not {port!r}")
    return int(port) or None


def _both(flag: str) -> str:
    """Name a flag in both of its spellings, with dashes and with underscores."""
    return f"--{flag} (--{flag.replace('-', '_')})" if "-" in flag else f"--{flag}"
