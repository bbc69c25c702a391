"""A part with the files that it needs, ready for a bundle or for another machine."""

import ast
import hashlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Self

import numpy as np
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, PlainSerializer, PlainValidator

from stageline.common.arrays import WIRE_DTYPES, DType, named_type, type_name
from stageline.pipeline.core.plan import Part, UserOperator
from stageline.pipeline.core.state import Holding

_CHUNK = 1 << 20


def check_relative(name: str) -> str:
    if {"", ".", ".."} & set(name.split("/")) or {"\\", "\0"} & set(name):
        raise ValueError(f"the path {name!r} leaves its folder")
    return name


def _parse_type(given: object) -> DType:
    name = type_name(given) if isinstance(given, np.dtype) else str(given)
    if name not in map(type_name, WIRE_DTYPES.values()):
        raise ValueError(f"{name!r} is not a type")
    return named_type(name)


Relative = Annotated[str, AfterValidator(check_relative)]
TypeName = Annotated[DType, PlainValidator(_parse_type), PlainSerializer(type_name)]


class Record(BaseModel):
    """Frozen data that travels as JSON, and is checked when it arrives."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)


class Digest(Record):
    """A file's checksum and size."""

    sha256: Annotated[str, Field(pattern="^[0-9a-f]{64}$")]
    size: Annotated[int, Field(ge=0)]

    @classmethod
    def of(cls, path: Path) -> Self:
        with path.open("rb") as file:
            return cls(sha256=hashlib.file_digest(file, "sha256").hexdigest(), size=file.tell())


class OperatorRecord(Record):
    """A `UserOperator` as JSON."""

    path: Relative
    domain: str
    name: str
    returns: TypeName | None


class PartRecord(Record):
    """A `Part` as JSON. Bundles store this, so it can only gain fields that have a default."""

    path: Relative
    inputs: list[str]
    outputs: list[str]
    nodes: int
    shapes: tuple[str, ...]
    function: str
    types: tuple[TypeName, ...]
    ops: list[OperatorRecord]
    holding: Holding | None = None
    params: str = ""

    @property
    def has_code(self) -> bool:
        """Whether it brings Python or a library along."""
        return bool(self.function or self.ops)

    def within(self, folder: Path) -> Part:
        ops = (UserOperator(str(folder / o.path), o.domain, o.name, o.returns) for o in self.ops)
        return replace(Part(**dict(self)), path=str(folder / self.path), ops=tuple(ops))


@dataclass(frozen=True)
class StageArtifact:
    """A part's record, and the files behind it."""

    record: PartRecord
    files: Mapping[str, Path]  # the keys are the names that the record uses

    def digests(self) -> dict[str, Digest]:
        return {name: Digest.of(path) for name, path in self.files.items()}

    def chunks(self, names: Iterable[str]) -> Iterator[tuple[str, bytes]]:
        for name in names:
            with self.files[name].open("rb") as file:
                while chunk := file.read(_CHUNK):
                    yield name, chunk


def pack(part: Part) -> StageArtifact:
    files: dict[str, Path] = {}
    folders: dict[Path, str] = {}

    def add(main: str) -> str:
        path = Path(main)
        folder = folders.setdefault(path.parent, str(len(folders)))
        own = part.files if main == part.path and not part.function else with_imports(path)
        files.update({f"{folder}/{each.relative_to(path.parent)}": each for each in sorted(own)})
        return f"{folder}/{path.name}"

    kept = {name: getattr(part, name) for name in PartRecord.model_fields}
    kept["path"] = add(part.path)
    kept["ops"] = [vars(op) | {"path": add(op.path)} for op in part.ops]
    return StageArtifact(PartRecord(**kept), files)


def with_imports(script: Path) -> set[Path]:
    """The script, and the modules beside it that it imports. A package comes with its data."""
    found, pending = set[Path](), [script]
    while pending:
        if (path := pending.pop()) in found:
            continue
        found.add(path)
        for name in _imported(path) if path.suffix == ".py" else ():
            pending += script.parent.glob(f"{name}.py")
            if any((package := script.parent / name).rglob("*.py")):
                pending += (each for each in package.rglob("*") if _is_content(each, package))
    return found


def _imported(path: Path) -> set[str]:
    try:
        nodes = list(ast.walk(ast.parse(path.read_bytes())))
    except SyntaxError:  # then nothing that works imports it
        return set()
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    names += [n.module or "" for n in nodes if isinstance(n, ast.ImportFrom) and not n.level]
    return {name.partition(".")[0] for name in names}


def _is_content(path: Path, package: Path) -> bool:
    names = path.relative_to(package).parts
    return path.is_file() and not any(name.startswith((".", "__pycache__")) for name in names)
