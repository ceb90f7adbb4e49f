"""A rank's side of the handshake with `serve`."""

from __future__ import annotations

import secrets
import socket

import distdebug
from distdebug.model import handshake, wire
from distdebug.model.errors import UsageError
from distdebug.model.handshake import RankInfo
from distdebug.model.job_file import JobFile

_CONNECT_SECONDS = 3.0
_CHALLENGE_SECONDS = 15.0
_WELCOME_SECONDS = 30.0  # `serve` may first have to close the previous run


class Unreachable(Exception):
    """`serve` cannot be reached, or is no longer accepting this rank."""


class WrongSecret(UsageError):
    """The process at the job file's address does not know the job file's secret."""


class ServeConnector:
    """Opens a rank's authenticated connections to `serve`, and remembers the working address."""

    def __init__(self, job: JobFile, info: RankInfo) -> None:
        self._job = job
        self._info = info
        self._addresses = job.addresses
        self._ticket = secrets.token_hex(16)  # tells `serve` which connections belong together

    def connect(self, purpose: str) -> socket.socket:
        problems: list[Exception] = []
        for address in self._addresses:
            try:
                connection = socket.create_connection((address, self._job.port), _CONNECT_SECONDS)
                try:
                    self._shake_hands(connection, purpose)
                except BaseException:
                    connection.close()
                    raise
            except (OSError, UnicodeError, wire.WireError, WrongSecret) as error:
                problems.append(error)
                continue
            self._addresses = [address]
            connection.settimeout(None)
            return connection
        for problem in problems:
            if isinstance(problem, WrongSecret):
                raise problem
        where = f"{self._addresses[0]} port {self._job.port}"
        reason = getattr(problems[0], "strerror", None) or problems[0]
        raise Unreachable(f"cannot reach `distdebug serve` at {where} ({reason})")

    def _shake_hands(self, connection: socket.socket, purpose: str) -> None:
        secret, nonce = self._job.secret, secrets.token_hex(16)
        handshake.notice_loss(connection)
        connection.settimeout(_CHALLENGE_SECONDS)
        connection.sendall(wire.encode("hello", nonce=nonce))
        challenge = _read_line(connection)
        nonces = (nonce, challenge.get("nonce"))
        expected = handshake.proof(secret, handshake.SERVE, *nonces)
        if not handshake.is_same(challenge.get("proof"), expected):
            connection.sendall(wire.encode("claim"))  # so that `serve` reports the wrong secret too
            raise WrongSecret(
                "the job file's secret is not that of the `distdebug serve` at its address; "
                "use the file that this `serve` wrote"
            )
        connection.sendall(
            wire.encode(
                "claim",
                proof=handshake.proof(secret, handshake.RANK, *nonces),
                version=distdebug.__version__,
                protocol=handshake.PROTOCOL,
                purpose=purpose,
                ticket=self._ticket,
                guest=self._info,
            )
        )
        connection.settimeout(_WELCOME_SECONDS)
        answer = _read_line(connection)
        if answer.get("is_late"):
            raise Unreachable(str(answer.get("reason")))
        if answer["kind"] != "welcome":
            raise UsageError(f"`distdebug serve` has refused this rank: {answer.get('reason')}")


def _read_line(connection: socket.socket) -> wire.Json:
    """Read one line a byte at a time, since the bytes after the handshake have another reader."""
    line = b""
    while not line.endswith(b"\n"):
        byte = connection.recv(1)
        if not byte or len(line) >= handshake.MAX_LINE_BYTES:
            raise wire.WireError("something else answers there" if byte else "it has hung up")
        line += byte
    return wire.Decoder().feed(line)[0]
