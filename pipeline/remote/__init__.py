"""Stages on other machines: in a `stageline worker`, or in a Ray actor."""

from importlib import import_module

from stageline.common.errors import ConfigError, extra
from stageline.pipeline.core.plan import Host, Site
from stageline.pipeline.stages.stage import Found


def survey(site: Site, kind: str) -> Found:
    """Each way there imports its own library, so neither is imported before it is needed."""
    try:
        way = import_module(f"{__name__}.{'host' if isinstance(site, Host) else 'cluster'}")
    except ImportError as error:
        raise ConfigError(f"{error}; for `cluster`, install {extra('ray')}") from error
    found: Found = way.survey(site, kind)
    return found
