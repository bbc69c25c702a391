"""The folder of a pipeline's stage files, which may outlive a cleaner of old temporary files."""

import os
import shutil
import tempfile
import threading
from collections.abc import Container
from io import BytesIO
from pathlib import Path
from typing import BinaryIO

_SMALL = 64 << 10  # a bundle can have thousands of such files, and descriptors are few


class StageFiles:
    """A private temporary folder. What it holds can be put back after it has been deleted."""

    def __init__(self) -> None:
        # Not a TemporaryDirectory, which a forked child would remove when it exits.
        self.folder = Path(tempfile.mkdtemp(prefix="stageline-"))
        self._held: dict[Path, BinaryIO] = {}
        self._lock, self._closed = threading.RLock(), False

    def new_folder(self) -> Path:
        """For one version's files."""
        return Path(tempfile.mkdtemp(dir=self.folder))

    def hold(self) -> None:
        """Keep hold of the files that have been added."""
        with self._lock:
            for path in self.folder.rglob("*"):
                if path.is_file() and path not in self._held:
                    self._held[path] = _handle(path)

    def remove(self, path: Path) -> None:
        with self._lock:
            path.unlink(missing_ok=True)
            if file := self._held.pop(path, None):
                file.close()

    def remove_all_but(self, kept: Container[Path]) -> None:
        """Of the folders that `new_folder` has made."""
        with self._lock:
            for folder in [each for each in self.folder.glob("*") if each not in kept]:
                shutil.rmtree(folder, ignore_errors=True)
            for path in [path for path in self._held if not any(p in kept for p in path.parents)]:
                self.remove(path)

    def restore(self) -> None:
        """Raises OSError."""
        with self._lock:
            if self._closed:
                return
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
            if self.folder.lstat().st_uid != os.geteuid():
                raise PermissionError(f"another user has taken the place of {self.folder}")
            for path in [path for path in self._held if not path.exists()]:
                path.parent.mkdir(parents=True, exist_ok=True)
                with (copy := self.folder / "restoring").open("wb") as file:
                    self._held[path].seek(0)
                    shutil.copyfileobj(self._held[path], file)
                old, self._held[path] = self._held[path], _handle(copy.rename(path))
                old.close()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            while self._held:
                self._held.popitem()[1].close()
            shutil.rmtree(self.folder, ignore_errors=True)


def _handle(path: Path) -> BinaryIO:
    return BytesIO(path.read_bytes()) if path.stat().st_size <= _SMALL else path.open("rb")
