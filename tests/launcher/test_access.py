"""The editor port runs code as the user, so it lets no one else in, and survives anything."""

import contextlib
import os
import socket
import struct
import subprocess
import sys

import psutil
import pytest

from harness import DEADLINE, Editor

WAITS = "x = 1  # @first"
INITIALIZE = b'{"seq":1,"type":"request","command":"initialize","arguments":{}}'
FRAME = b"Content-Length: %d\r\n\r\n%b" % (len(INITIALIZE), INITIALIZE)
NOBODY = 65534


def answer_to(port, data):
    with socket.create_connection(("127.0.0.1", port), DEADLINE) as connection:
        try:
            connection.sendall(data)
            return connection.recv(100)
        except ConnectionError:
            return b""


def test_probes_garbage_http_and_huge_frames_harm_nothing(plain, launch, connect, cleanup):
    script = plain(WAITS)
    job = launch("--debug-rank", 0, "--port", 0, script)
    socket.create_connection(("127.0.0.1", job.port)).close()
    with socket.create_connection(("127.0.0.1", job.port)) as reset:
        reset.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    cleanup.enter_context(socket.create_connection(("127.0.0.1", job.port)))  # says nothing
    for data in [
        b"POST / HTTP/1.1\r\nHost: localhost\r\n" + FRAME,
        bytes(range(256)) * 10,
        b"Content-Length: 16777217\r\n\r\n",
        b"Content-Length: -1\r\n\r\n",
        b"Content-Length: 2\r\n\r\n[]",
        b"Content-Length: 100000\r\n\r\n" + b"[" * 100000,
    ]:
        assert answer_to(job.port, data) == b""
    editor = connect(job.port).attach(script, "first")
    editor.stop(0)
    editor.resume()
    assert job.wait() == 0
    assert "Traceback" not in job.err


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another user")
def test_another_user_is_refused(plain, launch, connect):
    script = plain(WAITS)
    job = launch("--debug-rank", 0, "--port", 0, script)
    attempt = f"""
import os, socket, encodings.idna
os.setuid({NOBODY})
with socket.create_connection(("127.0.0.1", {job.port})) as hasty:
    hasty.sendall({FRAME!r})
with socket.create_connection(("127.0.0.1", {job.port})) as connection:
    try:
        connection.sendall({FRAME!r})
        print(connection.recv(100))
    except ConnectionError:
        print(b"")
"""
    assert subprocess.check_output([sys.executable, "-c", attempt]) == b"b''\n"
    job.expect(rf"refused a connection .* another user \(uid {NOBODY}\)")
    connect(job.port).attach(script, "first").stop(0)


def test_only_a_rank_with_the_secret_can_dial_in(plain, debug):
    job, editor = debug(plain(WAITS), "first")
    editor.stop(0)
    token = editor.evaluate(
        0, "sys.modules['pydevd'].get_global_debugger().authentication.client_access_token"
    )
    secret = token.strip("'").partition(":")[2]
    assert len(secret) == 64
    for process in job.processes():
        with contextlib.suppress(psutil.NoSuchProcess):  # a helper may have ended since
            assert secret not in " ".join([*process.cmdline(), *process.environ().values()])

    links = psutil.Process(job.process.pid).net_connections()
    (port,) = {link.laddr.port for link in links if link.status == "LISTEN"} - {job.port}
    with contextlib.closing(Editor.connect(port)) as impostor:
        question = impostor.take(lambda m: m["type"] == "request", "question")
        impostor.send_message(
            {
                "type": "response",
                "request_seq": question["seq"],
                "success": True,
                "body": {"clientAccessToken": f"1:{secret}"},
            }
        )
        impostor.wait_closed()
        assert impostor.received == [question]
    assert editor.evaluate(0, "rank") == "0"


def test_a_host_beyond_loopback_comes_with_a_warning(plain, start):
    # In a network namespace of its own, so that nothing can really reach it.
    isolate = ["unshare", "--net", "--map-root-user"]
    if subprocess.run([*isolate, "true"], capture_output=True).returncode:
        pytest.skip("network namespaces are not available")
    program = [*isolate, sys.executable, "-m", "distdebug"]
    job = start("run", "--debug-host", "0.0.0.0", "--port", 0, plain("pass"), program=program)
    assert job.wait() == 0
    assert "warning: anyone who can reach 0.0.0.0:" in job.err
