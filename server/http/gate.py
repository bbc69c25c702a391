"""What every HTTP request passes before its handler runs: the browser check, token and limits."""

import asyncio
import re
from contextlib import ExitStack
from http import HTTPStatus
from urllib.parse import unquote

from aiohttp import HttpVersion11, web

from stageline.common.errors import InputError, NotAllowed
from stageline.common.waiting import Wait
from stageline.proto.credentials import is_here
from stageline.proto.json import MAX_JSON
from stageline.server.http import kserve, openai, openapi, plain
from stageline.server.http.routes import BINARY, JSON, JSON_LENGTH, Call, Refusal, Reply, Route
from stageline.server.limits import Limits
from stageline.server.repository import Repository

PATIENCE = 30.0  # seconds for a request's head, and for its body on top of its time at SLOWEST
SLOWEST = 16 << 10  # bytes a second

_JSON_WEIGHT = 5  # as Python's objects, JSON takes so many times the memory of other messages
_JSON_LIMIT = MAX_JSON, "of JSON", "use KServe's binary extension"


def _describe(call: Call) -> Reply:
    plans = (each.engine.plan for each in call.repository.served)
    return Reply.of(openapi.describe(ROUTES, plans, bool(call.repository.settings.token_file)))


def _pattern(path: str) -> re.Pattern[str]:
    fields = {"name": "(?P<name>.+?)", "version": "(?P<version>[^/]+)"}
    return re.compile(path.replace(".", r"\.").format(**fields) + "/?")


ROUTES = [
    *plain.ROUTES,
    *kserve.ROUTES,
    *openai.ROUTES,
    Route("GET", "/openapi.json", _describe, "This description."),
]
_PATTERNS = [(_pattern(route.path), route) for route in ROUTES]


class Gate:
    """The checks before each handler. They apply the same limits as the gRPC port's gate."""

    def __init__(self, repository: Repository, limits: Limits) -> None:
        self._repository, self._limits = repository, limits
        settings = repository.settings
        self._max_message = int(settings.max_message)
        # Otherwise `Host` is not checked: a token or TLS keeps pages out, or all may call.
        self._trusts_locals = not (settings.token_file or settings.tls or settings.anonymous)

    def admit(self, request: web.BaseRequest, held: ExitStack) -> tuple[Route, re.Match[str]]:
        self._refuse_web_pages(request)
        route, match = _find(request.method, request.rel_url.raw_path)
        if not route.is_health:
            self._limits.authenticate(request.headers.get("Authorization", ""))
            self._limits.admit_call(route.path, held)
        return route, match

    async def read(
        self, request: web.BaseRequest, route: Route, match: re.Match[str], held: ExitStack
    ) -> Call:
        wait, body = Wait(_timeout(request)), b""
        if route.method == "POST":
            body = await self._read_body(request, route)
            is_mixed = _is_mixed(request, route)
            text = kserve.json_length(request.headers, body) if is_mixed else len(body)
            _check_size(text, *_JSON_LIMIT)
            self._limits.admit_message(route.path, len(body) + (_JSON_WEIGHT - 1) * text, held)
        found = {key: unquote(value) for key, value in match.groupdict().items()}
        name, version = found.get("name"), found.get("version", "")
        return Call(self._repository, name, version, request.headers, body, wait)

    def _refuse_web_pages(self, request: web.BaseRequest) -> None:
        """Any page that the user opens can have the browser call loopback.

        The browser then names the page in `Origin`, except in a GET to the page's own host. So a
        page whose host has been made to resolve to loopback gives itself away by `Host`.
        """
        if "Origin" in request.headers:
            raise NotAllowed("this server takes no calls from web pages, which send an `Origin`")
        if self._trusts_locals and not is_here(host := request.headers.get("Host", "localhost")):
            raise NotAllowed(
                f"without a token, this server answers only to localhost, and not {host!r:.100}; "
                "behind a proxy, set `server.token_file` or `server.anonymous`"
            )

    async def _read_body(self, request: web.BaseRequest, route: Route) -> bytes:
        if request.content_type not in (JSON, BINARY):  # the second also stands for none
            raise Refusal(
                HTTPStatus.UNSUPPORTED_MEDIA_TYPE,
                f"the Content-Type must be {JSON}; with curl, use --json in place of -d",
            )
        limit = self._max_message, "in all", "send less, or raise `server.max_message`"
        if self._max_message > MAX_JSON and not _is_mixed(request, route):
            limit = _JSON_LIMIT
        _check_size(request.content_length or 0, *limit)
        if "Expect" in request.headers and request.version == HttpVersion11:
            await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            request.writer.output_size = 0
        chunks, size, late = [], 0, asyncio.get_running_loop().time() + PATIENCE
        try:
            while not request.content.at_eof():
                async with asyncio.timeout_at(late + size / SLOWEST):
                    chunks.append(await request.content.readany())
                _check_size(size := size + len(chunks[-1]), *limit)
        except TimeoutError:
            raise Refusal(HTTPStatus.REQUEST_TIMEOUT, "the body came too slowly") from None
        except web.RequestPayloadError as error:
            raise InputError(f"the body cannot be read: {error}") from error
        return b"".join(chunks)


def _find(method: str, path: str) -> tuple[Route, re.Match[str]]:
    method, other = "GET" if method == "HEAD" else method, None
    for pattern, route in _PATTERNS:
        if match := pattern.fullmatch(path):
            if route.method == method:
                return route, match
            other = other or route
    if other:
        raise Refusal(HTTPStatus.METHOD_NOT_ALLOWED, f"this path takes {other.method}")
    raise Refusal(HTTPStatus.NOT_FOUND, "there is no such path; /openapi.json lists them")


def _is_mixed(request: web.BaseRequest, route: Route) -> bool:
    """Whether tensors' bytes follow the JSON."""
    is_kserve_request = route.path.startswith("/v2/models/")
    return is_kserve_request and JSON_LENGTH in request.headers


def _timeout(request: web.BaseRequest) -> float | None:
    given = request.query.get("timeout")
    try:
        return None if given is None else float(given)
    except ValueError:
        raise InputError(f"`timeout` is a number of seconds, not {given!r:.40}") from None


def _check_size(size: int, limit: int, what: str, remedy: str) -> None:
    if size > limit:
        problem = f"the request has over {limit:,} bytes {what}; {remedy}"
        raise Refusal(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, problem)
