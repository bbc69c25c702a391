"""The tickets on a host that wait for their stages' inputs. It only decides."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from stageline.pipeline.core.topology import Topology
from stageline.pipeline.worker.protocol import Leg, Outcome, Report

Worker = tuple[int, int]  # its stage and replica


class TicketGate:
    """The tickets that are held back. Each comes out once: to be sent, or with its answer."""

    def __init__(self, topology: Topology) -> None:
        self._topology = topology
        self._held: defaultdict[Worker, list[Leg]] = defaultdict(list)
        self._arrived: dict[tuple[int, int], int] = {}  # by slot and source: the last attempt
        self._spoilt: dict[int, tuple[int, str]] = {}  # by slot: an attempt, and any error

    def hold(self, leg: Leg, workers: Iterable[Worker]) -> None:
        for worker in workers:
            self._held[worker].append(leg)

    def arrive(self, attempt: int, slot: int, source: int) -> None:
        self._arrived[slot, source] = attempt

    def spoil(self, attempt: int, slot: int, error: str = "") -> None:
        """No more of this attempt is to run."""
        self._spoilt[slot] = max(self._spoilt.get(slot, (0, "")), (attempt, error))

    def release(self) -> Iterator[tuple[Worker, Leg, Report | None]]:
        """In their order, unless replicas before the stage may overtake each other anyway."""
        for worker, legs in self._held.items():
            stage, blocked = worker[0], False
            for leg in legs.copy():
                attempt, error = self._spoilt.get(leg.slot, (0, ""))
                if attempt == leg.attempt:
                    legs.remove(leg)
                    outcome: Outcome = "failed" if error else "done"
                    yield worker, leg, Report(leg.serial, outcome, error=error, slot=leg.slot)
                elif not blocked and self._has_inputs(stage, leg):
                    legs.remove(leg)
                    yield worker, leg, None
                else:
                    blocked = self._topology.sequences or self._topology.in_order[stage]

    def _has_inputs(self, stage: int, leg: Leg) -> bool:
        sources = self._topology.awaits[stage]
        return all(self._arrived.get((leg.slot, each)) == leg.attempt for each in sources)
