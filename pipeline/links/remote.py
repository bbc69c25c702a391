"""A stage at the end of a link, run one request at a time, to try it out."""

import time
from collections.abc import Sequence

from stageline.pipeline.links import transport
from stageline.pipeline.links.link import Reply, Task
from stageline.pipeline.plan import Part, Placement, Site
from stageline.pipeline.stages.stage import Outputs, Ran, Upcoming
from stageline.proto.arrays import Array


class RemoteStage:
    on_cpu: Sequence[str] = ()

    def __init__(self, site: Site, part: Part, placement: Placement) -> None:
        self._link = transport(site).connect(site, part, placement, guest=True)
        try:
            self.device_name, self.replay, *_ = self._link.open()
        except BaseException:
            self.close()
            raise

    def run(
        self, inputs: Sequence[Array], outputs: Outputs, upcoming: Upcoming | None = None
    ) -> Ran:
        """The way there and back counts as copying."""
        started = time.monotonic()
        reply = self._ask("run", inputs)
        outputs.write(reply.outputs)
        return Ran("eager", time.monotonic() - started - reply.compute)

    def time_nodes(self, inputs: Sequence[Array]) -> list[tuple[str, float]]:
        return list(self._ask("time", inputs).kernels)

    def close(self) -> None:
        self._link.close()

    def _ask(self, task: Task, inputs: Sequence[Array]) -> Reply:
        self._link.send(task, inputs)
        return self._link.receive().checked()
