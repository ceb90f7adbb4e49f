"""Starts distdebug for VS Code's F5, in the interpreter that is selected there.

If an adapter fails to start, VS Code shows nothing at all, so this file checks first and answers
with a dialog. It needs only the standard library.
"""

import json
import os
import subprocess
import sys


def refuse(reason: str) -> None:
    length = int(sys.stdin.buffer.readline().partition(b":")[2])
    while sys.stdin.buffer.readline().strip():
        pass
    request = json.loads(sys.stdin.buffer.read(length))
    error = {"id": 1, "format": "{reason}", "variables": {"reason": reason}, "showUser": True}
    response = {"seq": 1, "type": "response", "request_seq": request["seq"], "success": False}
    response.update(command=request["command"], message=reason, body={"error": error})
    body = json.dumps(response).encode()
    sys.stdout.buffer.write(b"Content-Length: %d\r\n\r\n%b" % (len(body), body))
    sys.stdout.buffer.flush()
    os.read(0, 1)  # an adapter that exits first gets a second, vaguer dialog


def main() -> None:
    command = [sys.executable, "-m", "distdebug"]
    check = subprocess.run([*command, "--version"], stdin=subprocess.DEVNULL, capture_output=True)
    if check.returncode == 0:
        os.execv(sys.executable, [*command, "adapter"])
    cause = check.stderr.decode(errors="replace").strip().rpartition("\n")[2]
    refuse(
        f"distdebug cannot start in {sys.executable}. Install it there, or choose the interpreter "
        f'that has it with "Python: Select Interpreter". ({cause.rpartition(": ")[2]})'
    )


if __name__ == "__main__":
    main()
# Written by distdebug init; format 1, checksum 90d3be8675590fc6
