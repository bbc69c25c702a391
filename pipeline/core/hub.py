"""Models on Hugging Face, named `hf://OWNER/REPOSITORY[@REVISION]/FILE` or by their URL."""

import logging
import os
import posixpath
import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from stageline.common.errors import ConfigError, Unavailable

# A revision has no slash unless it is quoted, or is one of the hub's own such as refs/pr/1.
_REVISION = r"(?P<revision>refs/(?:pr|convert)/[^/]+|[^/]+)"
_NAME = re.compile(rf"hf://(?P<repository>[^/@]+/[^/@]+)(?:@{_REVISION})?/(?P<file>.+)")
_URL = re.compile(
    r"https?://(?:www\.)?(?:huggingface|hf)\.co/(?P<repository>(?:[^/]+/)?[^/]+)"
    rf"/(?:resolve|blob|raw)/{_REVISION}/(?P<file>[^?#]+)(?:[?#].*)?"
)
_TRY_LATER = 408, 429  # besides 5xx

log = logging.getLogger(__name__)


class HubFile(NamedTuple):
    """A file in a repository on Hugging Face."""

    repository: str
    revision: str | None
    file: str

    def __str__(self) -> str:
        revision = f"@{self.revision}" if self.revision else ""
        return f"hf://{self.repository}{revision}/{self.file}"


def is_url(source: str) -> bool:
    """Whether the source is no path. `fetch` says which URLs it can download."""
    return re.match(r"[a-z][a-z0-9]+://", source, re.IGNORECASE) is not None


def fetch(source: str) -> Path:
    """The local file for a path or a file on the hub. Downloads go to Hugging Face's own cache."""
    return _download(_parse(source)) if is_url(source) else Path(source)


def fetch_beside(source: str, name: str) -> None:
    """Have a file that a model refers to lie beside it."""
    if is_url(source):
        model = _parse(source)
        _download(model._replace(file=posixpath.join(posixpath.dirname(model.file), name)))


def find_near(source: str, name: str) -> Path | None:
    """The local file for a name that is relative to a source's folder, if there is such a file.

    A file that cannot be asked for is not taken to be absent, except under HF_HUB_OFFLINE, where
    the cache stands for the repository.
    """
    if not is_url(source):
        path = Path(os.path.normpath(Path(source).absolute().parent / name))
        return path if os.path.lexists(path) else None
    near = _parse(source)
    file = posixpath.normpath(posixpath.join(posixpath.dirname(near.file), name))
    if file.startswith("../"):
        return None
    return _download_if_any(near._replace(file=file))


def blob_folders(folder: Path) -> list[Path]:
    """Where the links in a folder lead if it is part of a snapshot in Hugging Face's cache.

    A file's bytes are with its repository, or in a store that all repositories share.
    """
    for snapshots in folder.parents:
        repository = snapshots.parent
        if snapshots.name == "snapshots" and repository.name.startswith("models--"):
            return [repository / "blobs", repository.parent / "blobs"]
    return []


def _parse(source: str) -> HubFile:
    if found := _NAME.fullmatch(source):
        file = found["file"]
    elif found := _URL.fullmatch(source):
        file = unquote(found["file"])
    else:
        raise ConfigError(
            f"{source} names no file on Hugging Face; write hf://OWNER/REPOSITORY[@REVISION]/FILE, "
            "or download the model and give its path"
        )
    return HubFile(found["repository"], found["revision"] and unquote(found["revision"]), file)


def _download(wanted: HubFile) -> Path:
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    from huggingface_hub import constants, hf_hub_download

    constants.HF_HUB_DISABLE_TELEMETRY = True  # in case the program imported it before us
    log.info("fetching %s", wanted)
    try:
        return Path(hf_hub_download(wanted.repository, wanted.file, revision=wanted.revision))
    except Exception as error:  # the hub's errors and its HTTP library's share no base class
        raise _explain(wanted, error, constants.HF_HUB_OFFLINE) from error


def _download_if_any(wanted: HubFile) -> Path | None:
    from huggingface_hub import _CACHED_NO_EXIST, constants, try_to_load_from_cache

    with suppress(ValueError, OSError):  # the download explains a bad name or cache
        cached = try_to_load_from_cache(wanted.repository, wanted.file, revision=wanted.revision)
        if cached is _CACHED_NO_EXIST or (cached is None and constants.HF_HUB_OFFLINE):
            return None
    try:
        return _download(wanted)
    except ConfigError as error:
        if _status(_cause(error.__cause__ or error)) == 404:
            return None
        raise


def _cause(error: BaseException) -> BaseException:
    from huggingface_hub.errors import LocalEntryNotFoundError

    if isinstance(error, LocalEntryNotFoundError):  # it blames the network, whatever the cause
        return error.__cause__ or error
    return error


def _status(error: BaseException) -> int:
    return getattr(getattr(error, "response", None), "status_code", 0)


def _explain(wanted: HubFile, error: BaseException, offline: bool) -> ConfigError:
    """A failure may pass unless the name is invalid or the hub has refused it."""
    from huggingface_hub.errors import HFValidationError

    error = _cause(error)
    status = _status(error)
    kind = ConfigError
    if isinstance(error, HFValidationError):
        remedy = "check the name"
    elif offline:
        remedy = "it is not in the cache, so unset HF_HUB_OFFLINE"
    elif 400 <= status < 500 and status not in _TRY_LATER:
        remedy = "check the name, and set HF_TOKEN if the model is private or gated"
    else:
        kind, remedy = Unavailable, "check the network and the disk, and try again"
    reason = " ".join(str(error).split())
    return kind(f"cannot fetch {wanted}; {remedy}, or give a path ({reason})")
