"""The `stageline.v1.Worker` service. Each stage that it hosts has a process of its own."""

import logging
import secrets
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from functools import partial

from stageline.common.errors import ConfigError, InputError
from stageline.common.waiting import in_background
from stageline.pipeline.core.backends import BACKENDS
from stageline.pipeline.core.ort import explain
from stageline.pipeline.planner.devices import find_devices
from stageline.pipeline.remote.agent import Agent
from stageline.pipeline.remote.handshake import Serve, dial
from stageline.pipeline.remote.link import Broken
from stageline.pipeline.remote.load import OTHER_VERSION, PROTOCOL, JoinRequest, LoadRequest
from stageline.pipeline.remote.messages import DIAL_SECONDS, greeting
from stageline.pipeline.remote.store import Store
from stageline.pipeline.worker.process import WorkerProcess
from stageline.pipeline.worker.protocol import Ready, WorkerInit
from stageline.proto import worker_pb2 as pb
from stageline.proto import worker_pb2_grpc
from stageline.server.gate import Context

Replies = Iterator[pb.Progress]

log = logging.getLogger(__name__)


class WorkerService(worker_pb2_grpc.WorkerServicer):
    """The service that runs stages on this machine's devices, for pipelines elsewhere."""

    def __init__(self, store: Store, token: str, allow_python: bool) -> None:
        self._store, self._token, self._allow_python = store, token, allow_python
        self._agents: dict[bytes, Agent] = {}  # by key

    def accept(self, hello: bytes) -> Serve:
        """What serves a link that has proved the token. Raises Broken to refuse it."""
        agent = self._agent(hello[:-1])
        return partial(agent.listen, hello[-1])

    def Survey(self, request: pb.SurveyRequest, context: Context) -> pb.SurveyResponse:
        if request.kind not in BACKENDS:
            raise InputError(f"{request.kind!r:.60} is no kind of device")
        devices, reason, cores, quota = find_devices(request.kind)
        listed = (pb.SurveyResponse.Device(**each._asdict()) for each in devices)
        return pb.SurveyResponse(
            protocol=PROTOCOL, devices=listed, reason=reason, cores=cores, quota=quota
        )

    def Join(self, request: pb.JoinRequest, context: Context) -> Replies:
        if request.protocol != PROTOCOL:
            raise InputError(OTHER_VERSION)
        return _holding(context, partial(self._join, request))

    def Host(self, messages: Iterator[pb.ToStage], context: Context) -> Replies:
        return _holding(context, partial(self._host, messages, context))

    def Connect(self, request: pb.ConnectRequest, context: Context) -> Replies:
        return _holding(context, partial(self._connect, request))

    def _agent(self, key: bytes) -> Agent:
        if agent := self._agents.get(key):
            return agent
        raise Broken("the worker there has no share in this pipeline")

    def _join(self, request: pb.JoinRequest, held: ExitStack) -> Replies:
        agent = held.enter_context(closing(Agent(JoinRequest.model_validate_json(request.share))))
        self._agents[key := secrets.token_bytes(16)] = agent
        held.callback(self._agents.pop, key)
        yield pb.Progress(key=key)
        agent.ended.wait()

    def _host(self, messages: Iterator[pb.ToStage], context: Context, held: ExitStack) -> Replies:
        load = next(messages, pb.ToStage()).load
        stage, agent = LoadRequest.model_validate_json(load.stage), self._agent(load.key)
        if stage.is_code and not self._allow_python:
            code = "Python, operator libraries or a provider's options"
            raise ConfigError(f"its worker takes {code} only if it is started with --allow-python")
        upload = held.enter_context(self._store.receiving(stage.files))
        yield pb.Progress(missing=upload.missing)
        while any(upload.missing.values()):
            chunk = next(messages, pb.ToStage()).chunk
            upload.write(chunk.file, chunk.data)
        place = agent.topology, load.number, load.replica, load.birth
        init = WorkerInit(upload.finish_as(stage.part), stage.placement, *place)
        worker, loaded = agent.start(init, partial(_kill_with, context))
        if not loaded.error:
            log.info("a stage runs on %s in process %d", stage.kind, Ready.read(loaded).pid)
        yield pb.Progress(report=loaded.encode())
        if not loaded.error:
            worker.silent.wait()

    def _connect(self, request: pb.ConnectRequest, held: ExitStack) -> Replies:
        agent, ca = self._agent(request.key), request.ca or None
        hello = greeting(request.peer_key, agent.number)
        link = dial(request.address, self._token, ca, hello, request.name, DIAL_SECONDS)
        held.callback(link.close)
        with agent.sending_by(request.machine, link):
            yield pb.Progress()
            while True:
                link.receive()


def _holding(context: Context, replies: Callable[[ExitStack], Replies]) -> Replies:
    """What they hold goes with the call, which can end at a `yield` and never run them again."""
    held = ExitStack()
    try:
        for reply in replies(held):
            # Callbacks run on the thread that serves all calls, so they must not wait.
            if not context.add_callback(lambda: in_background(held.close)):
                return
            yield reply
    except (OSError, LookupError, ValueError) as error:
        yield pb.Progress(broken=explain(error))
    finally:
        held.close()


def _kill_with(context: Context, worker: WorkerProcess) -> None:
    kill = partial(worker.kill, "its pipeline has dismissed it")
    if not context.add_callback(kill):
        kill()
