"""Many ranks in one process. They join with the real handshake, and answer as ranks and debugpy do.

Each has a stack of 30 frames, and stops again as soon as it is told to step.
"""

import asyncio
import os
import resource
import sys
import time

from distdebug.dap.channel import Channel
from distdebug.model import handshake, job_file, wire
from distdebug.model.handshake import RankInfo
from distdebug.model.hang_evidence import HangEvidence
from distdebug.model.history import History
from distdebug.model.messages.answers import Proceed, Pulse, Usage
from distdebug.model.messages.from_rank import DebuggerStarted, Ready
from distdebug.model.position import Position
from distdebug.model.snapshot import Frame, Snapshot
from distdebug.rank.agent.handshake import ServeConnector

STACK = [Frame(__file__, line, f"layer{line}", line > 2) for line in range(1, 31)]
ANSWERS = {
    "GetPulse": lambda: Pulse(still_for=0.0, is_paused=True, trains_alone=False),
    "GetSnapshot": lambda: Snapshot(STACK),
    "GetHangEvidence": lambda: HangEvidence(STACK, is_paused=True),
    "GetPosition": Position,
    "GetHistory": History,
    "GetUsage": lambda: Usage(time.monotonic(), 0.0, 1 << 30),
}


async def be_debugpy(connection, token, is_greeted, is_running):
    channel, line = Channel(*await asyncio.open_connection(sock=connection)), 1

    async def stop_on_entry():
        await is_running.wait()
        channel.event("stopped", threadId=1, reason="breakpoint")

    entry = asyncio.create_task(stop_on_entry())
    while request := await channel.receive():
        command = request["command"]
        line += command == "next"
        top = {"id": line, "name": "train", "line": line, "source": {"path": __file__}}
        bodies = {
            "pydevdAuthorize": {"clientAccessToken": token},
            "threads": {"threads": [{"id": 1, "name": "MainThread"}]},
            "stackTrace": {"stackFrames": [top]},
        }
        channel.respond(request, bodies.get(command))
        if command == "configurationDone":
            is_greeted.set()
        elif command == "next":
            channel.event("continued", threadId=1)
            channel.event("stopped", threadId=1, reason="step")
    entry.cancel()


async def be_rank(job, rank, world_size):
    info = RankInfo(
        rank, rank % 8, world_size, f"node{rank // 8}", os.getpid(), "MainThread", 0, True
    )
    connector, tasks = ServeConnector(job, info), []
    probe = await asyncio.to_thread(connector.connect, handshake.PROBE)
    reader, writer = await asyncio.open_connection(sock=probe)
    is_greeted, is_running, decoder = asyncio.Event(), asyncio.Event(), wire.Decoder()
    while data := await reader.read(1 << 16):
        for line in decoder.feed(data):
            kind = line["kind"]
            order = wire.unpack(line, [Proceed]).start_debugger if kind == "Proceed" else None
            if order:
                link = await asyncio.to_thread(connector.connect, handshake.DEBUGGER)
                debugpy = be_debugpy(link, order.token, is_greeted, is_running)
                tasks.append(asyncio.create_task(debugpy))
                await is_greeted.wait()
                writer.write(wire.pack(DebuggerStarted()))
            if order or kind == "RankSetup":
                writer.write(wire.pack(Ready(os.getpid()), id=0))
            elif kind == "Proceed":
                is_running.set()
            elif "id" in line:
                answer = ANSWERS[kind]() if kind in ANSWERS else None
                writer.write(wire.pack(answer, reply_to=line["id"]))


async def main(path, world_size):
    hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(4096, hard_limit), hard_limit))
    job = job_file.read(path)
    await asyncio.gather(*(be_rank(job, rank, world_size) for rank in range(world_size)))


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1], int(sys.argv[2])))
