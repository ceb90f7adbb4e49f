"""A DAP channel on standard input and output."""

from __future__ import annotations

import asyncio
import os

from distdebug.dap.channel import Channel


async def take_stdio() -> Channel:
    """Move stdin and stdout to a channel, so that no rank reads a frame and no print breaks one."""
    source, sink = os.fdopen(os.dup(0), "rb", 0), os.fdopen(os.dup(1), "wb", 0)
    nowhere = os.open(os.devnull, os.O_RDWR)
    for descriptor in (0, 1):
        os.dup2(nowhere, descriptor)
    os.close(nowhere)
    loop = asyncio.get_running_loop()
    reader = asyncio.StreamReader()
    await loop.connect_read_pipe(lambda: asyncio.StreamReaderProtocol(reader), source)
    transport, protocol = await loop.connect_write_pipe(
        lambda: asyncio.StreamReaderProtocol(asyncio.StreamReader()), sink
    )
    return Channel(reader, asyncio.StreamWriter(transport, protocol, None, loop))
