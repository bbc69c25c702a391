"""A stage on another machine, run one request at a time, to try it out."""

import json
from collections.abc import Sequence
from contextlib import ExitStack, closing

from stageline.common.arrays import Array
from stageline.common.errors import ConfigError
from stageline.pipeline.core.plan import Host, Part, Placement, Site
from stageline.pipeline.core.topology import Topology
from stageline.pipeline.remote.mesh import Mesh
from stageline.pipeline.stages.stage import Outputs, Ran, Upcoming
from stageline.pipeline.worker.protocol import Ready, Report, Task


class RemoteStage:
    """A `Stage` on another machine. It raises what that raised, and gives up at the `timeout`."""

    on_cpu: Sequence[str] = ()
    seconds = 0.0, 0.0  # of the last run's computing and copying there, without the way

    def __init__(self, site: Site, part: Part, placement: Placement) -> None:
        self._timeout = site.timeout
        topology = Topology.lone(part, site)
        with ExitStack() as stack:
            mesh = Mesh(topology, [site] if isinstance(site, Host) else [], slots=0)
            stack.callback(mesh.close)
            self._worker = stack.enter_context(closing(mesh.spawn(part, placement, probe=True)))
            self.device_name, self.replay, *_ = Ready.read(self._next_report())
            self.close = stack.pop_all().close

    def run(
        self, inputs: Sequence[Array], outputs: Outputs, upcoming: Upcoming | None = None
    ) -> Ran:
        self._worker.try_out(inputs)
        report = self._next_report()
        outputs.write(self._worker.outputs())
        self.seconds = report.compute, report.copy
        return Ran("eager", report.copy)

    def time_nodes(self, inputs: Sequence[Array]) -> list[tuple[str, float]]:
        self._worker.try_out(inputs, Task.TIME)
        return list(map(tuple, json.loads(self._next_report().detail)))

    def _next_report(self) -> Report:
        if (report := self._worker.next_report(self._timeout)).error:
            raise (ConfigError if report.outcome == "unsupported" else RuntimeError)(report.error)
        return report
