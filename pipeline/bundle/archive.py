"""A ZIP archive whose every member has a checksum, and whose manifest has a version."""

import hashlib
import io
import json
import shutil
import stat
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from stageline.common.errors import ConfigError
from stageline.pipeline.bundle.artifact import check_relative

FORMAT = 1
MANIFEST, SUMS = "manifest.json", "SHA256SUMS"

MAX_BYTES = 256 << 30  # unpacked
MAX_MEMBERS = 100_000
MAX_TEXT = 32 << 20  # bytes in the manifest, and in the checksums

_DAMAGE = zipfile.BadZipFile, zlib.error, EOFError, KeyError, ValueError, RuntimeError


class Archive:
    """An open bundle. It hands nothing out before comparing its checksum."""

    def __init__(self, path: Path, archive: zipfile.ZipFile) -> None:
        self._path, self._zip = path, archive
        members = [member for member in archive.infolist() if not member.is_dir()]
        self.size = sum(member.file_size for member in members)
        if self.size > MAX_BYTES or len(members) > MAX_MEMBERS:
            raise ConfigError(
                f"{path} unpacks to {self.size:,} bytes in {len(members):,} files; "
                f"the limits are {MAX_BYTES >> 30} GiB and {MAX_MEMBERS:,}"
            )
        self.names = [check_relative(member.filename) for member in members]
        if any(stat.S_ISLNK(member.external_attr >> 16) for member in members):
            raise ValueError("it has a link, which could lead out of it")
        self.manifest: dict[str, Any] = json.loads(self._text(MANIFEST))
        version = self.manifest.get("format") if isinstance(self.manifest, dict) else None
        if not isinstance(version, int):
            raise ValueError("its manifest has no format")
        if version > FORMAT:
            raise ConfigError(
                f"{path} has the newer format {version}, and this Stageline reads up to {FORMAT}; "
                "upgrade it"
            )
        lines = self._text(SUMS).decode().splitlines()
        self._sums = {name: digest for digest, _, name in (each.partition("  ") for each in lines)}
        if sorted(self.names) != sorted([*self._sums, SUMS]):
            raise ValueError("its files are not those that it has checksums for")
        self.read(MANIFEST)

    def read(self, name: str) -> bytes:
        self._copy(name, content := io.BytesIO())
        return content.getvalue()

    def unpack(self, folder: Path) -> None:
        if self.size > (free := shutil.disk_usage(folder).free):
            raise ConfigError(
                f"{self._path} unpacks to {self.size:,} bytes, but {folder.parent} has only "
                f"{free:,}; set TMPDIR to a larger place"
            )
        for name in self._sums:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            with (folder / name).open("xb") as file:
                self._copy(name, file)

    def _text(self, name: str) -> bytes:
        if name not in self.names or self._zip.getinfo(name).file_size > MAX_TEXT:
            raise ValueError(f"it has no {name} of at most {MAX_TEXT >> 20} MiB")
        with self._zip.open(name) as member:
            return member.read(MAX_TEXT)

    def _copy(self, name: str, target: IO[bytes]) -> None:
        with self._zip.open(name) as member:
            if _copy(member, target) != self._sums[name]:
                raise ValueError(f"{name} does not match its checksum")


@contextmanager
def opened(path: Path) -> Iterator[Archive]:
    try:
        file = path.open("rb")
    except OSError as error:
        raise ConfigError(f"cannot read {path.absolute()}: {error.strerror}") from error
    with file:
        truncated = ConfigError(f"{path} is truncated, or not a bundle; copy or build it again")
        if not zipfile.is_zipfile(file):
            raise truncated
        try:
            with zipfile.ZipFile(file) as archive:
                if MANIFEST not in archive.namelist():  # what is left may end in an inner archive
                    raise truncated
                yield Archive(path, archive)
        except ConfigError:
            raise
        except (*_DAMAGE, OSError) as error:
            raise ConfigError(
                f"{path} is damaged or altered: {error}; copy or build it again"
            ) from error


def write(path: Path, manifest: Mapping[str, Any], files: Mapping[str, Path]) -> None:
    """Members are not compressed, since weights hardly shrink and would take long to unpack."""
    text = json.dumps({"format": FORMAT, **manifest}, indent=1).encode()
    with zipfile.ZipFile(path, "w") as archive:
        sums = {MANIFEST: hashlib.sha256(text).hexdigest()}
        archive.writestr(_member(MANIFEST), text)
        for name, source in files.items():
            member = _member(name, source.stat().st_size)
            with source.open("rb") as file, archive.open(member, "w") as target:
                sums[name] = _copy(file, target)
        archive.writestr(_member(SUMS), "".join(f"{sums[name]}  {name}\n" for name in sums))


def _member(name: str, size: int = 0) -> zipfile.ZipInfo:
    member = zipfile.ZipInfo(name)
    member.file_size, member.external_attr = size, 0o644 << 16
    return member


def _copy(source: IO[bytes], target: IO[bytes]) -> str:
    digest = hashlib.sha256()
    while chunk := source.read(1 << 20):
        digest.update(chunk)
        target.write(chunk)
    return digest.hexdigest()
