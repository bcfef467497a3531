"""`python proxy.py HOST PORT`: an HTTP proxy that supports only CONNECT, and prints each target address."""

import asyncio
import sys
from contextlib import closing, suppress


async def relay_bytes(reader, writer):
    with closing(writer), suppress(OSError):
        while data := await reader.read(1 << 16):
            writer.write(data)
            await writer.drain()


async def handle_connect(reader, writer):
    with closing(writer), suppress(OSError, EOFError):
        target = (await reader.readuntil(b"\r\n\r\n")).split()[1].decode()
        print(target, flush=True)
        target_reader, target_writer = await asyncio.open_connection(*target.split(":"))
        writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
        await asyncio.gather(relay_bytes(reader, target_writer), relay_bytes(target_reader, writer))


async def main():
    await (await asyncio.start_server(handle_connect, *sys.argv[1:])).serve_forever()


if __name__ == "__main__":
    asyncio.run(main())
