"""Changes a running pipeline: its weights, or its whole configuration."""

import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from stageline.common.errors import ConfigError
from stageline.pipeline.config.keys import Config
from stageline.pipeline.planner.placing import Placed
from stageline.pipeline.planner.planner import make_plan
from stageline.pipeline.runtime.engine import Engine
from stageline.pipeline.runtime.memory import fits_beside, may_be_exclusive
from stageline.pipeline.runtime.version import Version

if TYPE_CHECKING:
    from stageline.pipeline.planner.params import Params


class Switcher:
    """Makes one change at a time, on a thread that gets no signals. An error changes nothing."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._turn = engine, threading.Lock()
        self._written = [engine.version]  # those whose files are on disk

    def load_params(self, source: "Params") -> None:
        from stageline.pipeline.planner.params import replace_weights  # it brings ONNX in

        with self._changing("write the new weights") as old:
            folder = Path(tempfile.mkdtemp(dir=old.folder))
            self._switch(old.with_weights(replace_weights(old.plan, old.config, source, folder)))

    def reload(self, config: Config, line: Sequence[Placed] | None = None) -> None:
        """Without a `name`, it keeps the one that it has, whatever its model is called now."""
        with self._changing("prepare the stages") as old:
            config = config.model_copy(update={"name": config.name or old.plan.name})
            folder = self._engine.files.new_folder()
            self._switch(Version.of(make_plan(config, folder, line), config, folder, before=old))

    @contextmanager
    def counted(self) -> Iterator[None]:
        """A reload, from the reading of its configuration on."""
        reloads = self._engine.metrics.reloads
        try:
            yield
        except Exception:
            reloads["error"] += 1
            raise
        reloads["ok"] += 1

    @contextmanager
    def _changing(self, job: str) -> Iterator[Version]:
        engine = self._engine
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
        engine, old = self._engine, self._engine.plan
        self._written.append(new)
        engine.files.hold()
        stages = zip(old.stages, engine.describe()["stages"], strict=True)
        pids = (pid for stage, described in stages if not stage.site for pid in described["pids"])
        if fits_beside(new.plan, pids):
            try:
                return engine.switch(new, beside=True)
            except ConfigError:
                # Open sequences would be lost with the old workers, even if the new ones are wrong.
                at_stake = old.state and engine.has_sequences
                if at_stake or not any(map(may_be_exclusive, new.plan.stages)):
                    raise
        return engine.switch(new, beside=False)

    def _remove_unused(self) -> None:
        files, live = self._engine.files, self._engine.versions
        needed = {path for each in live for path in _files_of(each)}
        for path in {path for each in self._written for path in _files_of(each)} - needed:
            files.remove(path)
        files.remove_all_but({each.folder for each in live})
        self._written = live


def _files_of(version: Version) -> Iterator[Path]:
    return (path for stage in version.plan.stages for path in stage.part.files)
