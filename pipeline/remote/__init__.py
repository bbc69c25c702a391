"""Stages on other machines: in a `stageline worker`, or in a Ray actor."""

from importlib import import_module
from typing import TYPE_CHECKING, cast

from stageline.common.errors import ConfigError, extra
from stageline.pipeline.core.plan import Host, Site

if TYPE_CHECKING:
    from stageline.pipeline.remote.link import Transport


def transport(site: Site) -> "Transport":
    """Each imports its own library, so neither is imported before it is needed."""
    name = "host" if isinstance(site, Host) else "cluster"
    try:
        return cast("Transport", import_module(f"{__name__}.{name}"))
    except ImportError as error:
        raise ConfigError(f"{error}; for `cluster`, install {extra('ray')}") from error
