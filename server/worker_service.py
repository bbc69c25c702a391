"""The `stageline.v1.Worker` service. Each stage that it hosts has a process of its own."""

import logging
import threading
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from typing import Any

import grpc

from stageline.common.errors import ConfigError, InputError
from stageline.common.waiting import in_background
from stageline.pipeline.core.backends import BACKENDS
from stageline.pipeline.core.ort import explain
from stageline.pipeline.planner.devices import find_devices
from stageline.pipeline.remote.executor import Executor
from stageline.pipeline.remote.handshake import Serve
from stageline.pipeline.remote.link import Broken, Reply
from stageline.pipeline.remote.load import PROTOCOL, LoadRequest
from stageline.pipeline.remote.store import Store
from stageline.pipeline.worker.protocol import Ready, Report, Task
from stageline.proto import worker_pb2 as pb
from stageline.proto import worker_pb2_grpc
from stageline.proto.messages import MAX_TENSOR_BYTES, read_tensors
from stageline.proto.writer import MessageWriter, numbered
from stageline.server.gate import Context

log = logging.getLogger(__name__)


class WorkerService(worker_pb2_grpc.WorkerServicer):
    """The service that runs stages on this machine's devices, for pipelines elsewhere."""

    def __init__(self, store: Store, allow_python: bool) -> None:
        self._store, self._allow_python = store, allow_python

    def accept(self, greeting: bytes) -> Serve:
        """What serves a link that has proved the token. Raises Broken to refuse it."""
        raise Broken("the worker expects no such link")

    def Survey(self, request: pb.SurveyRequest, context: Context) -> pb.SurveyResponse:
        if request.kind not in BACKENDS:
            raise InputError(f"{request.kind!r:.60} is no kind of device")
        devices, reason, cores, quota = find_devices(request.kind)
        listed = (pb.SurveyResponse.Device(**each._asdict()) for each in devices)
        return pb.SurveyResponse(
            protocol=PROTOCOL, devices=listed, reason=reason, cores=cores, quota=quota
        )

    def Host(self, messages: Iterator[pb.ToStage], context: Context) -> Iterator[Any]:
        # The call can end while this generator is at a `yield`, and then it never runs again.
        held = ExitStack()
        try:
            load = LoadRequest.model_validate_json(next(messages, pb.ToStage()).load)
            if load.part.has_python and not self._allow_python:
                raise ConfigError(
                    "its worker runs Python only if it is started with --allow-python"
                )
            upload = held.enter_context(self._store.receiving(load.files))
            # Callbacks run on the thread that serves all calls, and a process can be slow to die.
            if not context.add_callback(lambda: in_background(held.close)):
                return
            yield pb.FromStage(missing=upload.missing)
            while any(upload.missing.values()):
                chunk = next(messages, pb.ToStage()).chunk
                upload.write(chunk.file, chunk.data)
            upload.finish()
            executor = Executor(load.part.within(upload.folder), load.placement)
            held.callback(executor.close)
            if not context.is_active():
                return
            if not (loaded := executor.open()).error:
                pid = Ready.read(loaded).pid
                log.info("%s runs on %s in process %d", context.peer(), load.kind, pid)
                threading.Thread(target=_feed, args=(messages, executor), daemon=True).start()
            yield _write(Reply(loaded))
            while not loaded.error:
                yield _write(executor.receive())
        except (OSError, ValueError) as error:
            yield pb.FromStage(broken=explain(error))
        finally:
            held.close()


def _feed(messages: Iterator[pb.ToStage], executor: Executor) -> None:
    """The next job arrives and is unpacked while the one before runs."""
    with suppress(grpc.RpcError, Broken, ValueError):
        for message in messages:
            executor.send(Task(message.job.task), list(read_tensors(message.job.inputs).values()))
    executor.kill()


def _write(reply: Reply) -> bytes:
    report, outputs = reply
    if sum(array.nbytes for array in outputs) > MAX_TENSOR_BYTES:
        problem = f"its outputs are over the {MAX_TENSOR_BYTES:,} bytes of a link"
        report, outputs = Report(report.serial, "failed", error=problem), ()
    message = pb.FromStage(report=report.encode())
    return MessageWriter.of(message, "outputs", numbered(outputs)).join()
