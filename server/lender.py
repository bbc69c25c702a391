"""The `stageline.v1.Worker` service. Each stage that it hosts has a process of its own."""

import logging
import threading
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from typing import cast

import grpc

from stageline.pipeline.lab import Lab
from stageline.pipeline.links import guest
from stageline.pipeline.links.link import Reply, Task
from stageline.pipeline.links.order import PROTOCOL, Order
from stageline.pipeline.links.store import Store
from stageline.pipeline.ort import explain
from stageline.pipeline.planning.devices import find_devices
from stageline.pipeline.stages import KINDS
from stageline.proto import worker_pb2 as pb
from stageline.proto import worker_pb2_grpc
from stageline.proto.errors import ConfigError, InputError
from stageline.proto.messages import MAX_TENSOR_BYTES, add_tensors, read_tensors
from stageline.server.gate import Context

log = logging.getLogger(__name__)


class Lender(worker_pb2_grpc.WorkerServicer):
    def __init__(self, store: Store, allow_python: bool) -> None:
        self._store, self._allow_python = store, allow_python

    def Survey(self, request: pb.SurveyRequest, context: Context) -> pb.SurveyResponse:
        if request.kind not in KINDS:
            raise InputError(f"{request.kind!r:.60} is no kind of device")
        devices, reason, cores, quota = find_devices(request.kind)
        listed = (pb.SurveyResponse.Device(**each._asdict()) for each in devices)
        return pb.SurveyResponse(
            protocol=PROTOCOL, devices=listed, reason=reason, cores=cores, quota=quota
        )

    def Host(self, messages: Iterator[pb.ToStage], context: Context) -> Iterator[pb.FromStage]:
        # The call can end while this generator is at a `yield`, and then it never runs again.
        held, lab = ExitStack(), Lab(timeout=None)
        try:
            order = Order.model_validate_json(next(messages, pb.ToStage()).order)
            if order.part.has_python and not self._allow_python:
                raise ValueError("its worker runs Python only if it is started with --allow-python")
            delivery = held.enter_context(self._store.receiving(order.files))
            held.enter_context(lab).start()
            if not context.add_callback(held.close):
                return
            yield pb.FromStage(missing=delivery.missing)
            while any(delivery.missing.values()):
                chunk = next(messages, pb.ToStage()).chunk
                delivery.write(chunk.file, chunk.data)
            delivery.finish()
            loaded = lab.call(guest.load, order.part.within(delivery.folder), order.placement)
            if loaded.hello:
                log.info(
                    "%s runs on %s in process %d", context.peer(), order.kind, loaded.hello.pid
                )
                threading.Thread(target=_feed, args=(messages, lab), daemon=True).start()
            yield _write(loaded)
            while loaded.hello:
                yield _write(lab.result())
        except (OSError, ValueError) as error:
            yield pb.FromStage(outcome="dead", error=explain(error))
        finally:
            held.close()


def _feed(messages: Iterator[pb.ToStage], lab: Lab) -> None:
    """The next job arrives and is unpacked while the one before runs."""
    with suppress(grpc.RpcError, ConfigError, InputError):
        for message in messages:
            inputs = list(read_tensors(message.job.inputs).values())
            lab.submit(guest.do, cast(Task, message.job.task), inputs)
    lab.kill()


def _write(reply: Reply) -> pb.FromStage:
    if sum(array.nbytes for array in reply.outputs) > MAX_TENSOR_BYTES:
        reply = Reply("failed", f"its outputs are over the {MAX_TENSOR_BYTES:,} bytes of a link")
    message = pb.FromStage(
        outcome=reply.outcome,
        error=reply.error,
        compute_seconds=reply.compute,
        copy_seconds=reply.copy,
        kernels=(pb.FromStage.Kernel(name=name, seconds=time) for name, time in reply.kernels),
    )
    for field in pb.FromStage.Hello.DESCRIPTOR.fields_by_name if reply.hello else ():
        setattr(message.hello, field, getattr(reply.hello, field))
    add_tensors(message.outputs, ((str(i), array) for i, array in enumerate(reply.outputs)))
    return message
