"""Changes a running pipeline: its weights, its cuts, or its whole configuration."""

import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from stageline.common.errors import ConfigError
from stageline.pipeline.config.keys import Config
from stageline.pipeline.core.plan import Plan
from stageline.pipeline.planner.placing import Placed, place
from stageline.pipeline.planner.planner import make_plan
from stageline.pipeline.runtime.engine import Engine
from stageline.pipeline.runtime.instance import Handover
from stageline.pipeline.runtime.memory import fits_beside, may_be_exclusive
from stageline.pipeline.runtime.version import Version

if TYPE_CHECKING:
    from stageline.pipeline.planner.params import Params


class Switcher:
    """The maker of an engine's new versions.

    It makes one change at a time, on a thread that gets no signals. An error changes nothing.
    """

    def __init__(self, engine: Engine) -> None:
        self.engine, self._turn = engine, threading.Lock()
        self._written = [engine.version]  # those whose files are on disk

    def load_params(self, source: "Params") -> None:
        from stageline.pipeline.planner.params import names_in, replace_weights  # with ONNX

        with self._changing("write the new weights") as old:
            folder = Path(tempfile.mkdtemp(dir=old.folder))
            plan = replace_weights(old.plan, old.config, source, folder)
            self._switch(old.with_weights(plan, names_in(source)))

    def reload(self, config: Config, line: list[Placed] | None = None) -> None:
        """Without a `name`, it keeps the one that it has, whatever its model is called now."""
        with self._changing("prepare the stages") as old:
            config = config.model_copy(update={"name": config.name or old.plan.name})
            line, folder = line or place(config), self.engine.files.new_folder()
            self._switch(Version.of(make_plan(config, folder, line), config, line, folder, old))

    def recut(
        self, config: Config, line: list[Placed], pays: Callable[[Plan], bool], is_stuck: bool
    ) -> bool:
        """Cut the model of `config` for another line of stages. Returns whether that serves now.

        Requests that are under way start over if the old stages are stuck, or have to make room.
        """
        with self._changing("prepare the stages") as old:
            folder, keys = self.engine.files.new_folder(), [each.config for each in line]
            shorter = config.model_copy(update={"devices": [], "stages": keys})
            if old.config is not config or not pays(plan := make_plan(shorter, folder, line)):
                return False
            if _identity(plan) != _identity(old.plan):
                raise ConfigError("the model's files have changed since it was loaded; reload it")
            self._written.append(old.with_weights(plan))
            new = self._hold(old.with_cuts(_with_weights_of(old, plan, folder), folder))
            if not (beside := self._fits(new)) and old.plan.state and self.engine.has_sequences:
                raise ConfigError("the new stages do not fit beside the old, which have sequences")
            evacuates = is_stuck or not beside
            self.engine.switch(new, Handover(beside, expires=not beside, evacuates=evacuates))
            return True

    @contextmanager
    def counted(self) -> Iterator[None]:
        """A reload, from the reading of its configuration on."""
        reloads = self.engine.metrics.reloads
        try:
            yield
        except Exception:
            reloads["error"] += 1
            raise
        reloads["ok"] += 1

    @contextmanager
    def _changing(self, job: str) -> Iterator[Version]:
        engine = self.engine
        with self._turn:
            engine.check_open()
            try:
                engine.files.restore()
                yield engine.version
            except OSError as error:
                engine.check_open()
                raise ConfigError(f"cannot {job}: {error}") from error
            finally:
                self._remove_unused()

    def _switch(self, new: Version) -> None:
        engine, old = self.engine, self.engine.plan
        if self._fits(self._hold(new)):
            try:
                return engine.switch(new, Handover(beside=True))
            except ConfigError:
                # Open sequences would be lost with the old workers, even if the new ones are wrong.
                at_stake = old.state and engine.has_sequences
                if at_stake or not any(map(may_be_exclusive, new.plan.stages)):
                    raise
        return engine.switch(new, Handover(beside=False))

    def _hold(self, new: Version) -> Version:
        self._written.append(new)
        self.engine.files.hold()
        return new

    def _fits(self, new: Version) -> bool:
        stages = zip(self.engine.plan.stages, self.engine.describe()["stages"], strict=True)
        pids = (pid for stage, described in stages if not stage.site for pid in described["pids"])
        return fits_beside(new.plan, pids)

    def _remove_unused(self) -> None:
        files, live = self.engine.files, self.engine.versions
        needed = {path for each in live for path in _files_of(each)}
        for path in {path for each in self._written for path in _files_of(each)} - needed:
            files.remove(path)
        files.remove_all_but({each.folder for each in live})
        self._written = live


def _identity(plan: Plan) -> object:
    return plan.origin, plan.given, plan.returned


def _with_weights_of(old: Version, plan: Plan, folder: Path) -> Plan:
    """Those that `load_params` has replaced."""
    if not old.replaced:
        return plan
    from stageline.pipeline.planner.params import read_weights, replace_weights

    weights = read_weights(old.plan, old.config, old.replaced)
    return replace_weights(plan, old.config, weights, folder / "replaced")


def _files_of(version: Version) -> Iterator[Path]:
    return (path for stage in version.plan.stages for path in stage.part.files)
