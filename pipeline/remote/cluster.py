"""The link to a Ray actor. Ray places it, and carries tensors from one actor to the next."""

import logging
import os
import queue
import shutil
import signal
import socket
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import zip_longest
from typing import Any, NamedTuple

os.environ["RAY_USAGE_STATS_ENABLED"] = "0"

import ray
from ray.exceptions import ObjectLostError, RayActorError, RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from stageline.common.errors import ConfigError, Unavailable
from stageline.pipeline.bundle.artifact import pack
from stageline.pipeline.core import cache
from stageline.pipeline.core.plan import Cluster, Part, Placement
from stageline.pipeline.core.topology import FRONT, Topology
from stageline.pipeline.remote.link import Broken
from stageline.pipeline.remote.load import LoadRequest
from stageline.pipeline.remote.store import Store
from stageline.pipeline.stages import survey_here
from stageline.pipeline.stages.stage import Found
from stageline.pipeline.worker.machine import Machine
from stageline.pipeline.worker.process import WorkerProcess
from stageline.pipeline.worker.protocol import PASSED, Report, Task, WorkerInit

_LOST = "its input was lost with the actor that computed it"
_PING_SECONDS = 1.0  # at which the death of an idle actor is noticed

# Ray hides all GPUs from an actor that holds none. A probe is to see those that its node may use.
_PROBE = {"env_vars": {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}}

log = logging.getLogger(__name__)


class Away(NamedTuple):
    """A tensor that stays where it was computed, for a later stage to fetch."""

    reference: Any


class Reply(NamedTuple):
    """A worker's report, with what it has left in its slot."""

    report: Report
    outputs: Sequence[Any] = ()  # each an array, or `Away`


class StagelineActor:
    """A worker on a node of the cluster, and the upload of its files."""

    def __init__(self) -> None:
        self._held = ExitStack()

    def survey(self, kind: str) -> Found:
        return survey_here(kind)

    def expect(self, request: LoadRequest) -> list[str]:
        (folder := cache.folder("uploads")).mkdir(parents=True, exist_ok=True)
        limit = shutil.disk_usage(folder).total // 2
        store = Store(folder, limit, "set XDG_CACHE_HOME to a larger disk on that node")
        receiving = store.receiving(request.files)
        self._request, self._upload = request, self._held.enter_context(receiving)
        return list(self._upload.missing)

    def write(self, name: str, data: bytes) -> None:
        self._upload.write(name, data)

    def load(self) -> Report:
        topology = Topology.lone(part := self._upload.finish_as(self._request.part))
        init = WorkerInit(part, self._request.placement, topology)
        self._worker = WorkerProcess(init, Machine(topology, FRONT, slots=0))
        return self._worker.next_report()

    def do(self, task: Task, stay: Sequence[bool], *inputs: Any) -> Reply:
        """An output that is returned goes to the front process. One that is `put` stays here."""
        try:
            self._worker.try_out(inputs, task)
        except (MemoryError, ValueError) as error:
            return Reply(Report(0, "failed", error=str(error)))
        # A death is returned too. Ray would log an exception for every reply that is left unread.
        if (report := self._worker.next_report()).outcome not in PASSED:
            return Reply(report)
        marked = zip_longest(self._worker.outputs(), stay)
        return Reply(report, [Away(ray.put(each)) if stays else each for each, stays in marked])

    def check(self) -> None:
        if not self._worker.alive:
            raise Broken(self._worker.finish().error)
        self._worker.clear()


_Actor: Any = ray.remote(StagelineActor)


def survey(site: Cluster, kind: str) -> Found:
    _join(site.address)
    if (actor := _start_probe(site)) is None:
        needs = ", ".join(f"{name}: {amount:g}" for name, amount in site.resources)
        return Found([], f"no node has {needs}")
    try:
        with _explained():
            found: Found = ray.get(actor.survey.remote(kind))
    except Broken as error:
        raise ConfigError(f"{error}; every node needs this version of Stageline") from error
    finally:
        ray.kill(actor)
    return found


class ActorLink:
    """The way to an actor of its own. One thread sends while another receives. Any may close."""

    def __init__(self, part: Part, placement: Placement, probe: bool) -> None:
        site = placement.device.site
        assert isinstance(site, Cluster)
        self._site, self._part, self._placement, self._as_probe = site, part, placement, probe
        self._replies: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._actor: Any = None
        self._closed = False
        self._lock = threading.Lock()

    def open(self) -> Report:
        """Upload the stage, and return its worker's first report."""
        artifact = pack(self._part)
        request = LoadRequest.of(artifact, self._placement)
        with self._lock:
            if not self._closed:
                self._actor = (_start_probe if self._as_probe else _start)(self._site)
        if (actor := self._actor) is None:
            raise Broken("it has no actor")
        with _explained():
            missing = actor.expect.remote(request)
            if not ray.wait([missing], timeout=10)[0]:
                log.warning("waiting for Ray to find room for %s", dict(self._site.resources))
            for name, data in artifact.chunks(ray.get(missing)):
                ray.get(actor.write.remote(name, data))
            report: Report = ray.get(actor.load.remote())
        return report

    def send(self, task: Task, inputs: Sequence[Any], stay: Sequence[bool] = ()) -> None:
        """`stay` marks the outputs that are to be `Away`."""
        given = (each.reference if isinstance(each, Away) else each for each in inputs)
        self._replies.put(self._actor.do.remote(task, stay, *given))

    def receive(self) -> Reply:
        """The reply to the oldest task. Raises Broken, also while there is none."""
        with _explained():
            while not self._closed:
                try:
                    pending = self._replies.get(timeout=_PING_SECONDS)
                except queue.Empty:
                    ray.get(self._actor.check.remote())
                    continue
                if pending is not None:
                    return _outcome(pending)
        raise Broken("the link was closed")

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._replies.put(None)
            if self._actor is not None and ray.is_initialized():
                ray.kill(self._actor)


def _outcome(pending: Any) -> Reply:
    try:
        reply: Reply = ray.get(pending)
    except RayError as error:
        if isinstance(getattr(error, "cause", error), ObjectLostError):
            return Reply(Report(0, "lost", error=_LOST))
        raise
    if reply.report.outcome == "dead":
        raise Broken(reply.report.error)
    return reply


def _start(site: Cluster) -> Any:
    """Ray is not to restart it: a new actor has to be sent its stage again."""
    custom = dict(site.resources)
    cpus, gpus = custom.pop("CPU", 0), custom.pop("GPU", 0)
    return _Actor.options(num_cpus=cpus, num_gpus=gpus, resources=custom).remote()


def _start_probe(site: Cluster) -> Any:
    """On a node that has the resources, without taking them. None if there is no such node."""
    for node in ray.nodes():
        has = node["Resources"]
        if node["Alive"] and all(has.get(name, 0) >= amount for name, amount in site.resources):
            there = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
            return _Actor.options(
                num_cpus=0, scheduling_strategy=there, runtime_env=_PROBE
            ).remote()
    return None


def _join(address: str) -> None:
    """A program that has joined a cluster itself stays in that one."""
    if ray.is_initialized():
        return
    in_main = threading.current_thread() is threading.main_thread()
    handler = signal.getsignal(signal.SIGTERM)
    try:
        if address != "auto":  # Ray itself would try for minutes
            host, _, port = address.rpartition(":")
            socket.create_connection((host.strip("[]"), int(port)), timeout=5).close()
        ray.init(address, log_to_driver=False, logging_level=logging.WARNING)
    except (OSError, RuntimeError) as error:
        ray.shutdown()  # or the next attempt would find it half joined
        problem = f"cannot join a Ray cluster at {address}: {' '.join(str(error).split())}"
        if "Version mismatch" in problem:  # Ray has no class of error for this
            raise ConfigError(f"{problem}; use the cluster's Ray and Python") from error
        raise Unavailable(problem) from error
    finally:
        if in_main:  # Ray's own handler would end the process without draining
            with suppress(TypeError):
                signal.signal(signal.SIGTERM, handler)


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except RayActorError as error:
        lines = str(error).strip().splitlines()
        raise Broken(f"its Ray actor died ({lines[-1].strip():.300})") from None
    except RayError as error:
        raise Broken(f"its Ray actor failed: {getattr(error, 'cause', error)}") from None
