"""The files of a model. Listing them needs ONNX, so the list is remembered."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

from stageline.common.errors import ConfigError
from stageline.pipeline.core import hub
from stageline.pipeline.core.fingerprint import SourceFile
from stageline.pipeline.core.memo import remember


def model_files(source: str) -> list[SourceFile]:
    """The model, and then its external data, all of them fetched."""
    model = SourceFile(path := hub.fetch(source))

    def read() -> list[str]:
        from stageline.pipeline.graph.reader import data_files  # it brings ONNX in

        return data_files(path)

    names = remember(("data files", path.name), read, [model])
    for name in names:
        find_data(path, name, partial(hub.fetch_beside, source))
    # By their names, so that it shows if a link is turned elsewhere.
    return [model, *(SourceFile(_named(path, name)) for name in names)]


def find_data(path: Path, location: str, fetch_beside: Callable[[str], object]) -> Path:
    """The file has to be named inside the model's folder, and may be a link only as the model is.

    Caches link all files into a few folders, which also hold those of other models. So a model
    can reach there through its own links, but not by name. onnx-ir's check would refuse all links.
    """
    folder, file = path.parent.resolve(), _named(path, location)
    if file.is_relative_to(folder):
        if location != path.name:
            fetch_beside(str(file.relative_to(folder)))
        file = file.resolve()
        homes = folder, path.resolve().parent, *hub.blob_folders(folder)
        if any(map(file.is_relative_to, homes)):
            return file
    raise ConfigError(f"{path} keeps weights in {file}, outside its folder; move them in")


def _named(path: Path, location: str) -> Path:
    return Path(os.path.normpath(path.parent.resolve() / location))
