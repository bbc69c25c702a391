"""`AsyncClient`: the same calls as `Client`, for asyncio."""

import asyncio
import weakref
from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    AsyncIterator,
    Generator,
    Iterable,
    Iterator,
    Sequence,
)
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import count, islice
from typing import Any, Literal, Self, overload

from numpy.typing import ArrayLike

from stageline.client.connection import Connection, Rpc
from stageline.client.generation import RemoteGeneration
from stageline.client.latest import RemoteLatestStream
from stageline.client.sequence import ClientSequence
from stageline.client.servers import Servers
from stageline.client.steps import Ask, Call, Infer, Pause, Steps, Value
from stageline.client.stream import RemoteStream
from stageline.common.arrays import Inputs
from stageline.common.errors import InputError, StageError
from stageline.common.generation import Prompt, Question, Token
from stageline.common.result import Result
from stageline.common.stream import Answer, check_source, wanted_of
from stageline.common.waiting import RUN_TIMEOUT
from stageline.proto.credentials import File
from stageline.proto.messages import read_result

Source = Iterable[Inputs] | AsyncIterable[Inputs]


class AsyncClient:
    """A connection to a server, for asyncio. It has the methods of `Client`, to await.

    Any call may be cancelled. That cancels an `infer`, withdraws a `run`, and keeps the result of a
    `get_output` for the next one.
    """

    def __init__(
        self,
        address: str | Sequence[str],
        pipeline: str | None = None,
        token: str | None = None,
        ca: File | None = None,
        cert: File | None = None,
        key: File | None = None,
    ) -> None:
        self._servers = Servers(address, pipeline, token, ca, cert, key)
        self._steps = Steps(self._servers, asyncio.current_task, in_pieces=False)

    async def set_input(self, name: str, array: ArrayLike) -> None:
        await self._do(self._steps.set_input(name, array))

    async def run(self, *, timeout: float | None = RUN_TIMEOUT) -> int:
        return await self._do(self._steps.run(timeout))

    async def get_output(self, *, timeout: float | None = None) -> Result:
        return await self._do(self._steps.get_output(timeout))

    async def infer(
        self, inputs: Inputs, *, timeout: float | None = None, outputs: Iterable[str] | None = None
    ) -> Result:
        return await self._do(self._steps.infer(inputs, timeout, outputs))

    @overload
    def stream(
        self,
        iterable: Source,
        *,
        max_in_flight: int | None = None,
        outputs: Iterable[str] | None = None,
        latest: bool = False,
        return_errors: Literal[False] = False,
    ) -> AsyncGenerator[Result, None]: ...
    @overload
    def stream(
        self,
        iterable: Source,
        *,
        max_in_flight: int | None = None,
        outputs: Iterable[str] | None = None,
        latest: bool = False,
        return_errors: bool,
    ) -> AsyncGenerator[Answer, None]: ...
    async def stream(
        self,
        iterable: Source,
        *,
        max_in_flight: int | None = None,
        outputs: Iterable[str] | None = None,
        latest: bool = False,
        return_errors: bool = False,
    ) -> AsyncGenerator[Answer, None]:
        """For `async for`. An asynchronous source is read in this loop, others in a thread."""
        loop = asyncio.get_running_loop()
        source = _Pulled(iterable, loop) if isinstance(iterable, AsyncIterable) else iterable
        kind = RemoteLatestStream if latest else RemoteStream
        stream = kind(self._servers, source, max_in_flight, wanted_of(outputs))
        answers, thread = stream.answers(return_errors), ThreadPoolExecutor(1, "stageline-stream")
        try:
            while (answer := await loop.run_in_executor(thread, next, answers, None)) is not None:
                yield answer
        finally:
            stream.close()
            if isinstance(source, _Pulled):
                source.cancel()
            thread.shutdown(wait=False)

    def sequence(self) -> "AsyncSequence":
        """For `async with`, or to await."""
        return AsyncSequence(self)

    def generate(
        self,
        prompt: Prompt,
        *,
        max_tokens: int | None = None,
        temperature: float = 0,
        top_p: float = 1,
        top_k: int = 0,
        seed: int | None = None,
        stop: str | Iterable[str] = (),
        ignore_eos: bool = False,
        timeout: float | None = None,
    ) -> "AsyncTokens":
        """For `async for`. It sends at once, and a refusal comes in place of the first token."""
        question = Question.of(
            prompt, max_tokens, temperature, top_p, top_k, seed, stop, ignore_eos
        )
        return AsyncTokens(RemoteGeneration(self._servers, question, timeout))

    async def reload(self) -> None:
        await self._do(self._steps.reload())

    async def stop(self, *, timeout: float | None = None) -> None:
        await self._do(self._steps.stop(timeout))

    async def describe(self) -> dict[str, Any]:
        return await self._do(self._steps.describe())

    async def metrics(self) -> str:
        return await self._do(self._steps.metrics())

    async def close(self) -> None:
        """Free what the server holds for it, even if this call is cancelled."""
        await asyncio.shield(asyncio.get_running_loop().run_in_executor(None, self._steps.close))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def _do(self, call: Call[Value]) -> Value:
        try:
            step = next(call)
            while True:
                try:
                    response = await self._take(step)
                except BaseException as error:
                    step = call.throw(error)
                else:
                    step = call.send(response)
        except StopIteration as done:
            return done.value  # type: ignore[no-any-return]
        finally:
            call.close()  # at once, if an interrupt came between two steps

    async def _take(self, step: Ask | Infer | Pause) -> Any:
        if isinstance(step, Infer):  # not on a kept call, of which each would take a thread
            rpc = Rpc("Infer", step.message, step.deadline)
            return read_result(await self._rpc(step.connection, rpc))
        return await (self._rpc(*step) if isinstance(step, Ask) else _pause(step))

    async def _rpc(self, connection: Connection, rpc: Rpc) -> Any:
        loop, ended = asyncio.get_running_loop(), asyncio.Event()

        def on_end(_: object) -> None:
            with suppress(RuntimeError):  # the loop is closed
                loop.call_soon_threadsafe(ended.set)

        with connection.explained():
            pending = connection.start(rpc)
            try:
                pending.add_done_callback(on_end)
                await ended.wait()
            finally:
                pending.cancel()
            return pending.result()


class AsyncSequence:
    """A sequence on a server, for asyncio. A cancelled request leaves the state as it was."""

    def __init__(self, client: AsyncClient) -> None:
        self._client = client
        self._sequence: ClientSequence | None = None

    async def infer(self, inputs: Inputs, *, timeout: float | None = None) -> Result:
        if not self._sequence:
            raise InputError("the sequence is not open; use `async with client.sequence()`")
        return await self._client._do(self._client._steps.infer_in(self._sequence, inputs, timeout))

    @overload
    def stream(
        self, iterable: Source, *, return_errors: Literal[False] = False
    ) -> AsyncGenerator[Result, None]: ...
    @overload
    def stream(self, iterable: Source, *, return_errors: bool) -> AsyncGenerator[Answer, None]: ...
    async def stream(
        self, iterable: Source, *, return_errors: bool = False
    ) -> AsyncGenerator[Answer, None]:
        """For `async for`. An asynchronous source is read in this loop, others in a thread."""
        source = iterable if isinstance(iterable, AsyncIterable) else _threaded(iterable)
        indices = count()
        async for inputs in source:
            try:
                answer: Answer = await self.infer(inputs)
            except (InputError, StageError) as error:
                if not return_errors:
                    raise
                answer = error
            answer.index = next(indices)
            yield answer

    async def close(self) -> None:
        """Free the state, even if this call is cancelled."""
        if self._sequence:
            await asyncio.shield(asyncio.to_thread(self._sequence.close))

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> Self:
        opening = self._client._servers.first_to_accept
        self._sequence = self._sequence or await asyncio.to_thread(opening, ClientSequence)
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()


class AsyncTokens(AsyncIterator[Token]):
    """An answer's tokens. Closing it, dropping it or cancelling its reader cancels the answer."""

    def __init__(self, generation: RemoteGeneration) -> None:
        self._thread = ThreadPoolExecutor(1, "stageline-generate")
        self._tokens = self._thread.submit(generation.start)
        self._cancel = weakref.finalize(self, generation.cancel)

    async def __anext__(self) -> Token:
        try:
            if self._cancel.alive and (token := await self._next()):
                return token
            raise StopAsyncIteration
        except BaseException:
            await self.aclose()
            raise

    async def aclose(self) -> None:
        self._cancel()
        self._thread.shutdown(wait=False)

    def _next(self) -> asyncio.Future[Token | None]:
        return asyncio.wrap_future(self._thread.submit(lambda: next(self._tokens.result(), None)))


async def _threaded(source: Iterable[Inputs]) -> AsyncIterator[Inputs]:
    """A source that may block, read by a thread of its own."""
    items, thread = iter(check_source(source)), ThreadPoolExecutor(1, "stageline-stream")
    try:
        while item := await asyncio.wrap_future(thread.submit(list, islice(items, 1))):
            yield item[0]
    finally:
        thread.shutdown(wait=False)


async def _pause(pause: Pause) -> bool:
    ready = asyncio.Event()

    def look() -> None:
        if pause.ready():
            ready.set()

    with suppress(TimeoutError), pause.bell.heard_by(look):
        async with asyncio.timeout(pause.seconds):
            await ready.wait()
    return ready.is_set()


class _Pulled(Iterator[Inputs]):
    """An asynchronous source, for another thread to read."""

    def __init__(self, source: AsyncIterable[Inputs], loop: asyncio.AbstractEventLoop) -> None:
        self._source, self._loop = aiter(source), loop
        self._task: asyncio.Task[Any] | None = None
        self._cancelled = False

    def __next__(self) -> Inputs:
        item = asyncio.run_coroutine_threadsafe(self._pull(), self._loop).result()
        if not item:
            raise StopIteration
        return item[0]

    def cancel(self) -> None:
        self._cancelled = True
        if self._task:
            self._task.cancel()

    async def _pull(self) -> list[Inputs]:
        self._task = asyncio.current_task()
        with suppress(StopAsyncIteration):
            return [] if self._cancelled else [await anext(self._source)]
        return []
