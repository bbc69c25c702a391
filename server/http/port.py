"""The HTTP port. One thread does all its I/O, and each request's handler has another."""

import asyncio
import logging
import socket
import ssl
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from http import HTTPStatus
from typing import Any

from aiohttp import web

from stageline.common.errors import StagelineError
from stageline.common.waiting import Wait
from stageline.pipeline.config.keys import TlsConfig
from stageline.pipeline.config.values import TcpAddress
from stageline.server.http import gate, openai
from stageline.server.http.routes import Reply, plain_failure
from stageline.server.limits import FLUSH_SECONDS, MAX_CALLS, EvictingSet, Limits
from stageline.server.listeners import listening
from stageline.server.ports import make_room
from stageline.server.repository import Repository

MAX_IDLE = 2048  # connections that have no request under way
KEEP_ALIVE = 620.0  # seconds, which is longer than load balancers keep theirs

_SMALL = 64 << 10  # such a reply is cheaper to join than to write in parts

log = logging.getLogger(__name__)

# aiohttp logs a traceback for each malformed request, though its sender is told too.
_quiet = logging.getLogger(f"{__name__}.parser")
_quiet.disabled = True


@contextmanager
def http_port(address: TcpAddress, repository: Repository, limits: Limits) -> Iterator[str]:
    """Gives its URL."""
    tls = repository.settings.tls
    context, started = _tls_context(tls) if tls else None, Future[Callable[[], object]]()
    with listening(address, "`server.http` or --http") as (sockets, bound):
        main = _serve(sockets, context, gate.Gate(repository, limits), started)
        thread = threading.Thread(
            target=asyncio.run, args=[main], name="stageline-http", daemon=True
        )
        thread.start()
        stop = started.result()
        try:
            yield f"{'https' if tls else 'http'}://{bound}"
        finally:
            stop()
            thread.join()


async def _serve(
    sockets: Sequence[socket.socket],
    tls: ssl.SSLContext | None,
    checks: gate.Gate,
    started: Future[Callable[[], object]],
) -> None:
    loop, stopped, server = asyncio.get_running_loop(), asyncio.Event(), _Server(checks)
    options: dict[str, Any] = {"ssl": tls, "ssl_handshake_timeout": 10} if tls else {}
    listeners = [
        await loop.create_server(server, sock=each, backlog=socket.SOMAXCONN, **options)
        for each in sockets
    ]
    started.set_result(lambda: loop.call_soon_threadsafe(stopped.set))
    await stopped.wait()
    for listener in listeners:
        listener.close()
    server.pre_shutdown()
    await server.shutdown(FLUSH_SECONDS)


class _Server(web.Server):
    """The connections. Anyone can open one and send nothing, so the oldest of those gives way."""

    def __init__(self, checks: gate.Gate) -> None:
        super().__init__(
            self._respond, access_log=None, logger=_quiet, keepalive_timeout=KEEP_ALIVE
        )
        self._gate = checks
        self._threads = ThreadPoolExecutor(len(gate.ROUTES) * MAX_CALLS, "stageline-call")
        self._idle = EvictingSet(make_room(MAX_IDLE, share=1 / 8))
        self._silent: dict[object, asyncio.TimerHandle] = {}  # those with no request yet
        self._waits: dict[object, Wait] = {}

    def connection_made(self, handler: web.RequestHandler, transport: asyncio.Transport) -> None:
        super().connection_made(handler, transport)
        self._idle.add(handler, transport.abort)
        self._silent[handler] = self._loop.call_later(gate.PATIENCE, transport.abort)

    def connection_lost(
        self, handler: web.RequestHandler, exc: BaseException | None = None
    ) -> None:
        super().connection_lost(handler, exc)
        self._idle.discard(handler)
        self._cancel_timer(handler)
        if wait := self._waits.get(handler):
            wait.abandon()

    def _cancel_timer(self, connection: object) -> None:
        if timer := self._silent.pop(connection, None):
            timer.cancel()

    async def _respond(self, request: web.BaseRequest) -> web.StreamResponse:
        self._cancel_timer(request.protocol)
        with ExitStack() as held:  # until the reply has left
            try:
                reply = await self._handle(request, held)
            except ConnectionError:
                return web.Response()  # which nobody gets
            except Exception as error:
                if not isinstance(error, StagelineError | TimeoutError):
                    log.exception("%s %s failed", request.method, request.rel_url.raw_path[:200])
                failure = openai.failure if request.path.startswith("/v1/") else plain_failure
                reply = failure(error)
            return await self._send(request, reply)

    async def _handle(self, request: web.BaseRequest, held: ExitStack) -> Reply:
        route, match = self._gate.admit(request, held)
        if route.is_health:
            return route.handler(await self._gate.read(request, route, match, held))
        connection = request.protocol
        self._idle.discard(connection)
        held.callback(self._mark_idle, connection)
        call = await self._gate.read(request, route, match, held)
        self._waits[connection] = call.wait
        if not connection.transport:
            raise ConnectionResetError
        return await self._loop.run_in_executor(self._threads, route.handler, call)

    def _mark_idle(self, connection: web.RequestHandler) -> None:
        self._waits.pop(connection, None)
        if transport := connection.transport:
            self._idle.add(connection, transport.abort)

    async def _send(self, request: web.BaseRequest, reply: Reply) -> web.StreamResponse:
        headers = {"Content-Type": reply.content_type, **reply.headers}
        if reply.status == HTTPStatus.UNAUTHORIZED:
            headers["WWW-Authenticate"] = "Bearer"
        response, parts = web.StreamResponse(status=reply.status, headers=headers), reply.parts
        if reply.events:
            response.headers.update({"Cache-Control": "no-cache", "X-Accel-Buffering": "no"})
        elif (size := sum(map(len, parts))) <= _SMALL:
            response = web.Response(body=b"".join(parts), status=reply.status, headers=headers)
            parts = ()
        else:
            response.content_length = size
        if not request.content.is_eof():  # it was refused unread
            response.force_close()
        with suppress(ConnectionError), ExitStack() as stack:
            if reply.events:
                stack.callback(reply.events.close)
            await response.prepare(request)
            for part in parts if request.method != "HEAD" else ():
                await response.write(part)
            while reply.events and (event := await self._next(reply.events)):
                await response.write(event)
            await response.write_eof()
        return response

    async def _next(self, events: Iterator[bytes]) -> bytes:
        return await self._loop.run_in_executor(self._threads, next, events, b"")


def _tls_context(tls: TlsConfig) -> ssl.SSLContext:
    """The gRPC port has read the same files, and said what is wrong with them."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tls.cert, tls.key)
    if tls.client_ca:
        context.load_verify_locations(tls.client_ca)
        context.verify_mode = ssl.CERT_REQUIRED
    return context
