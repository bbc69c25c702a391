"""When to start another worker in the place of one that is gone, and when to give up."""

# Before each attempt to load, in seconds. The last is repeated.
BACK_OFF = (0.0, 0.25, 0.5, 1.0, 2.0, 4.0, 8.0)
# After workers that loaded, but then died young and before any run. Such a stage is not given up.
_FLAPPING, _YOUNG = (0.0, 0.25, 0.5, 1.0), 5.0


class RestartPolicy:
    """The history of one replica. It only decides.

    An outage is hopeless after as many failures to load as `BACK_OFF` has steps, or once it has
    lasted for `patience` seconds. Only the second applies to a shortage or a host that is away.
    """

    def __init__(self, patience: float) -> None:
        self.out_since: float | None = None
        self._patience = patience
        self._attempts = self._failures = self._flaps = 0

    def loaded(self) -> None:
        self.out_since, self._attempts, self._failures = None, 0, 0

    def died(self, now: float, age: float, has_run: bool) -> None:
        self.out_since = now
        self._flaps = self._flaps + 1 if age < _YOUNG and not has_run else 0

    def failed_to_load(self, now: float, may_pass: bool) -> None:
        self.out_since = self.out_since or now
        self._attempts += 1
        self._failures += not may_pass

    def is_hopeless(self, now: float) -> bool:
        if self.out_since is None:
            return False
        return self._failures >= len(BACK_OFF) or now >= self.out_since + self._patience

    @property
    def delay(self) -> float:
        flapping = _FLAPPING[min(self._flaps, len(_FLAPPING) - 1)]
        return max(flapping, BACK_OFF[min(self._attempts, len(BACK_OFF) - 1)])
