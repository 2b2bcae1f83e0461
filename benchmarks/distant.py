"""A stand-in for object storage, on loopback: each answer comes late, and only many connections
fill the link.
"""

import asyncio
import contextlib
import multiprocessing
import os
import socket

from aiohttp import web

DELAY = 0.030  # seconds before an answer begins
STREAM_RATE, LINK_RATE = 40e6, 200e6  # bytes a second, for one answer and for all together
_STEP = 1 << 18


class _Storage:
    def __init__(self, folder, sent):
        self._folder, self._sent, self._busy_until = folder, sent, 0.0

    async def answer(self, request):
        await asyncio.sleep(DELAY)
        if not (path := self._folder / request.match_info["name"]).is_file():
            raise web.HTTPNotFound
        found = path.stat()
        wanted = range(found.st_size)[request.http_range]
        response = web.StreamResponse(
            headers={"ETag": f'"{found.st_mtime_ns}"', "Accept-Ranges": "bytes"}
        )
        if "Range" in request.headers:
            response.set_status(206)
            response.headers["Content-Range"] = (
                f"bytes {wanted.start}-{wanted.stop - 1}/{found.st_size}"
            )
        response.content_length = len(wanted)
        with contextlib.suppress(ConnectionError), open(path, "rb") as file:
            await response.prepare(request)
            if request.method == "GET":
                await self._send(response, file, wanted)
        return response

    async def _send(self, response, file, wanted):
        clock = asyncio.get_running_loop().time
        own_due = clock()
        for start in wanted[::_STEP]:
            data = os.pread(file.fileno(), min(_STEP, wanted.stop - start), start)
            self._busy_until = max(self._busy_until, clock()) + len(data) / LINK_RATE
            own_due += len(data) / STREAM_RATE
            await asyncio.sleep(max(own_due, self._busy_until) - clock())
            await response.write(data)
            self._sent.value += len(data)


def _serve(folder, listening, sent):
    app = web.Application()
    app.router.add_get("/{name:.*}", _Storage(folder, sent).answer)
    web.run_app(app, sock=listening, backlog=1024, print=None, access_log=None)


@contextlib.contextmanager
def storage(folder):
    """The URL of `folder`, and a counter whose `value` is the bytes that have been sent."""
    context = multiprocessing.get_context("spawn")
    with socket.create_server(("127.0.0.1", 0), backlog=1024) as listening:
        sent = context.RawValue("q")
        (
            server := context.Process(target=_serve, args=(folder, listening, sent), daemon=True)
        ).start()
        try:
            yield f"http://127.0.0.1:{listening.getsockname()[1]}", sent
        finally:
            server.kill()
            server.join()
