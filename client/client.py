"""`Client`: a pipeline's calls, over gRPC."""

import threading
from collections.abc import Generator, Iterable, Sequence
from functools import partial
from typing import Any

from numpy.typing import ArrayLike

from stageline.client.generation import RemoteGeneration
from stageline.client.kept import KeptCalls
from stageline.client.latest import RemoteLatestStream
from stageline.client.sequence import ClientSequence
from stageline.client.servers import Servers
from stageline.client.steps import Ask, Call, Infer, Pause, Steps, Value
from stageline.client.stream import RemoteStream
from stageline.common.arrays import Inputs
from stageline.common.calls import Calls
from stageline.common.generation import Question, Token
from stageline.common.result import Result
from stageline.common.sequence import SequenceCalls
from stageline.common.stream import Stream, Wanted
from stageline.common.waiting import RUN_TIMEOUT, Wait, uninterrupted
from stageline.proto.credentials import File


class Client(Calls):
    """A connection to `stageline serve`, at `host:port` or `unix:PATH`. Safe from many threads.

    Of several addresses, it goes on to the next when one does not accept a request. `pipeline` is
    needed where a server has several.

    `ca` turns TLS on: it is the PEM file of the authority that signed the server's certificate.
    `cert` and `key` are the client's own PEM files, for a server that asks for them.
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
        self._kept = KeptCalls()
        self._steps = Steps(self._servers, threading.get_ident, in_pieces=True)

    def set_input(self, name: str, array: ArrayLike) -> None:
        self._do(self._steps.set_input(name, array))

    def run(self, *, timeout: float | None = RUN_TIMEOUT) -> int:
        return self._do(self._steps.run(timeout))

    def get_output(self, *, timeout: float | None = None) -> Result:
        return self._do(self._steps.get_output(timeout))

    def infer(
        self, inputs: Inputs, *, timeout: float | None = None, outputs: Iterable[str] | None = None
    ) -> Result:
        return self._do(self._steps.infer(inputs, timeout, outputs))

    def sequence(self) -> SequenceCalls:
        opening = partial(self._servers.first_to_accept, ClientSequence)
        # If Ctrl-C comes meanwhile, the sequence is opened all the same, and dropped.
        return RemoteSequence(self, uninterrupted(opening))

    def reload(self) -> None:
        """Have the server read the pipeline's files again. After an error, the old one goes on."""
        self._do(self._steps.reload())

    def stop(self, *, timeout: float | None = None) -> None:
        self._do(self._steps.stop(timeout))

    def describe(self) -> dict[str, Any]:
        return self._do(self._steps.describe())

    def metrics(self) -> str:
        return self._do(self._steps.metrics())

    def close(self) -> None:
        """Free its sequences, inputs and unread results. The server goes on."""
        self._steps.close()

    def _stream(
        self, source: Iterable[Inputs], max_in_flight: int | None, wanted: Wanted, latest: bool
    ) -> Stream[Inputs, Any]:
        kind = RemoteLatestStream if latest else RemoteStream
        return kind(self._servers, source, max_in_flight, wanted)

    def _generate(self, question: Question, timeout: float | None) -> Generator[Token, None, None]:
        return RemoteGeneration(self._servers, question, timeout).start()

    def _do(self, call: Call[Value]) -> Value:
        try:
            step = next(call)
            while True:
                try:
                    response = self._take(step)
                except BaseException as error:
                    step = call.throw(error)
                else:
                    step = call.send(response)
        except StopIteration as done:
            return done.value  # type: ignore[no-any-return]
        finally:
            call.close()  # at once, if an interrupt came between two steps

    def _take(self, step: Ask | Infer | Pause) -> Any:
        if isinstance(step, Infer):
            return self._kept.infer(step)
        if isinstance(step, Ask):
            return step.connection.call(step.rpc)
        return Wait(step.seconds).until(step.ready, step.bell)


class RemoteSequence(SequenceCalls):
    """A sequence on a server."""

    def __init__(self, client: Client, sequence: ClientSequence) -> None:
        self._client, self._sequence = client, sequence

    def infer(self, inputs: Inputs, *, timeout: float | None = None) -> Result:
        return self._client._do(self._client._steps.infer_in(self._sequence, inputs, timeout))

    def close(self) -> None:
        self._sequence.close()
