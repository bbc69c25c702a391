"""The files that pipelines have uploaded to this machine, kept by content within a size limit.

    files/DIGEST     each file that has arrived whole
    held/ANY/...     the files of a stage that is running, as hard links under their own names
    locks/XX         locked during an upload, so that replicas send their files once

A held folder is locked by its owner, so one that can be locked is left over from a dead process.
"""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from stageline.pipeline.bundle.artifact import Digest, PartRecord
from stageline.pipeline.core.plan import Part
from stageline.pipeline.graph.reader import read_model


class Upload:
    """One stage's files. `write` those that are `missing`, then `finish`."""

    def __init__(
        self, folder: Path, files: Mapping[str, Digest], known: Path, lock: ExitStack
    ) -> None:
        self.folder = folder
        self.missing: dict[str, int] = {}  # with the bytes still to come
        self._files, self._known, self._lock = files, known, lock

    def write(self, name: str, data: bytes) -> None:
        if len(data) > self.missing.get(name, -1):
            raise ValueError(f"more of {name!r} was sent than was announced")
        with (self.folder / name).open("r+b") as file:
            file.seek(self._files[name].size - self.missing[name])
            self.missing[name] -= file.write(data)

    def finish(self) -> None:
        for name in self.missing:
            path, digest = self.folder / name, self._files[name]
            if Digest.of(path) != digest:
                raise ValueError(f"{name!r} does not match its checksum")
            path.chmod(0o400)
            with suppress(FileExistsError):
                os.link(path, self._known / digest.sha256)
        self._lock.close()

    def finish_as(self, record: PartRecord) -> Part:
        self.finish()
        if not (part := record.within(self.folder)).function:
            read_model(Path(part.path))  # which refuses one that names files outside its folder
        return part


class Store:
    """The folder of uploads. `remedy` ends the error for files that do not fit."""

    def __init__(self, root: Path, limit: int, remedy: str = "raise --cache-size") -> None:
        self._root, self._limit, self._remedy = root, limit, remedy
        self._known, self._held = root / "files", root / "held"
        for folder in self._known, self._held:
            folder.mkdir(0o700, parents=True, exist_ok=True)
        with _locked(root):
            self._make_room(0)

    @contextmanager
    def receiving(self, files: Mapping[str, Digest]) -> Iterator[Upload]:
        """The files stay for as long as the block lasts. Raises OSError if they do not fit."""
        with ExitStack() as stack:
            with _locked(self._root):
                folder = Path(tempfile.mkdtemp(dir=self._held))
                stack.enter_context(_locked(folder))
                stack.callback(shutil.rmtree, folder, ignore_errors=True)
            lock = stack.enter_context(ExitStack())
            lock.enter_context(_locked(self._lock_of(files)))
            upload = Upload(folder, files, self._known, lock)
            for name, digest in files.items():
                if not self._recall(digest, folder / name):
                    upload.missing[name] = digest.size
            with _locked(self._root):
                if not self._make_room(sum(upload.missing.values())):
                    raise OSError(
                        f"its {sum(each.size for each in files.values()):,} bytes do not fit in "
                        f"the cache of {self._limit:,} there; {self._remedy}"
                    )
                for name, size in upload.missing.items():
                    with (folder / name).open("xb") as file:
                        file.truncate(size)  # so that it counts from now on
            yield upload

    def _lock_of(self, files: Mapping[str, Digest]) -> Path:
        largest = max(files.values(), key=lambda each: each.size, default=None)
        folder = self._root / "locks" / (largest.sha256[:2] if largest else "")
        folder.mkdir(parents=True, exist_ok=True)
        return folder

    def _recall(self, digest: Digest, path: Path) -> bool:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            os.link(known := self._known / digest.sha256, path)
        except FileNotFoundError:
            return False
        if intact := Digest.of(path) == digest:
            path.touch()
        else:
            path.unlink()
            known.unlink(missing_ok=True)
        return intact

    def _make_room(self, needed: int) -> bool:
        """Drop what dead processes held, and then unused files, the least recently used first."""
        for folder in self._held.iterdir():
            with suppress(BlockingIOError, FileNotFoundError), _locked(folder, fcntl.LOCK_NB):
                shutil.rmtree(folder, ignore_errors=True)
        stats = {}
        for parent, _, names in os.walk(self._root):
            for path in (Path(parent, name) for name in names):
                with suppress(FileNotFoundError):
                    stats[path] = path.stat()
        room = self._limit - sum({each.st_ino: each.st_size for each in stats.values()}.values())
        unused = [p for p, each in stats.items() if p.parent == self._known and each.st_nlink == 1]
        if needed > room + sum(stats[path].st_size for path in unused):
            return False
        for path in sorted(unused, key=lambda each: stats[each].st_mtime):
            if needed > room:
                room += stats[path].st_size
                path.unlink(missing_ok=True)
        return True


@contextmanager
def _locked(folder: Path, flags: int = 0) -> Iterator[None]:
    fd = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | flags)
        yield
    finally:
        os.close(fd)
