"""The answer to one request."""

from collections.abc import Iterable, Iterator, Sequence
from typing import overload

from stageline.common.arrays import Array, type_name, type_of
from stageline.common.errors import suggest


class Result(Sequence[Array]):
    """The model's outputs, by position or by name. The arrays are the caller's to keep."""

    __slots__ = ("_arrays", "_names", "id", "index")

    def __init__(self, id: int, names: Iterable[str], arrays: Iterable[Array]) -> None:
        self.id = id
        self.index: int | None = None  # type: ignore[assignment]  # its place in a stream's source
        self._names = tuple(names)
        self._arrays = tuple(arrays)

    def keys(self) -> list[str]:
        return list(self._names)

    @overload
    def __getitem__(self, key: int | str) -> Array: ...
    @overload
    def __getitem__(self, key: slice) -> Sequence[Array]: ...
    def __getitem__(self, key: int | str | slice) -> Array | Sequence[Array]:
        if not isinstance(key, str):
            return self._arrays[key]
        if key not in self._names:
            raise KeyError(f"no output is named {key!r}; {suggest(key, self._names)}")
        return self._arrays[self._names.index(key)]

    def __iter__(self) -> Iterator[Array]:
        return iter(self._arrays)

    def __len__(self) -> int:
        return len(self._arrays)

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and name in self._names

    def __repr__(self) -> str:
        outputs = (
            f"{name}: {type_name(type_of(array))}{list(array.shape)}"
            for name, array in zip(self._names, self._arrays, strict=True)
        )
        return f"<Result {self.id}: {', '.join(outputs)}>"
