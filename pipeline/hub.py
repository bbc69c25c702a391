"""Models named `hf://OWNER/REPOSITORY/FILE`, from Hugging Face."""

import logging
import os
import re
from pathlib import Path

from stageline.proto.errors import ConfigError

HUB_SCHEME = "hf://"

log = logging.getLogger(__name__)


def is_url(source: str) -> bool:
    """Whether the source is no path. `fetch` says which URLs it can download."""
    return re.match(r"[a-z][a-z0-9]+://", source, re.IGNORECASE) is not None


def fetch(source: str) -> Path:
    """The local file for a path or an `hf://` name. Downloads go to Hugging Face's own cache."""
    if not source.startswith(HUB_SCHEME):
        return Path(source)
    parts = source.removeprefix(HUB_SCHEME).split("/", 2)
    if len(parts) < 3 or not all(parts):
        raise ConfigError(f"{source} names no file; write hf://OWNER/REPOSITORY/FILE")
    owner, repository, file = parts

    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    from huggingface_hub import constants, hf_hub_download

    constants.HF_HUB_DISABLE_TELEMETRY = True  # in case the program imported it before us
    log.info("fetching %s", source)
    try:
        return Path(hf_hub_download(f"{owner}/{repository}", file))
    except Exception as error:  # the hub's errors and its HTTP library's share no base class
        reason = " ".join(str(error).split())
        raise ConfigError(
            f"cannot fetch {source}; check the name and the network, or give a path ({reason})"
        ) from error


def fetch_beside(source: str, name: str) -> None:
    """Have a file that a model refers to lie beside it."""
    if source.startswith(HUB_SCHEME):
        fetch(f"{source.rpartition('/')[0]}/{name}")
