"""Compiled kernels, in memory and on disk.

Starting a compiler costs more than a kernel does, so all that a program lacks are built as one
module. The cache keeps each module, and for each kernel the name of a module that has it.
"""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress

from stageline.pipeline import cache
from stageline.pipeline.kernels.codegen.dialects import module_text
from stageline.pipeline.kernels.program import Kernel, Launch
from stageline.pipeline.stages.gpu.driver import Driver, Module
from stageline.proto.errors import ConfigError

_SHELF = "kernels"


class Modules:
    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._key = driver.info.name, driver.info.driver, driver.compiler, _digest(self._text([]))
        self._by_kernel: dict[str, Module] = {}
        self._by_name: dict[str, Module] = {}

    def __getitem__(self, kernel: Kernel) -> Module:
        return self._by_kernel[kernel.name]

    def provide(self, launches: Iterable[Launch]) -> None:
        lacking = {
            each.kernel: each for each in launches if each.kernel.name not in self._by_kernel
        }
        if new := {kernel: each for kernel, each in lacking.items() if not self._recall(kernel)}:
            self._build(new)

    def _recall(self, kernel: Kernel) -> bool:
        name = (cache.read(_SHELF, (self._key, kernel.name)) or b"").decode()
        if name and name not in self._by_name and (binary := cache.read(_SHELF, (self._key, name))):
            with suppress(Exception):  # a driver may refuse what an older one made
                self._by_name[name] = self._driver.load(binary)
        if name in self._by_name:
            self._by_kernel[kernel.name] = self._by_name[name]
        return name in self._by_name

    def _build(self, launches: Mapping[Kernel, Launch]) -> None:
        text = self._text([*launches])
        try:
            binary = self._driver.compile(text)
        except Exception as error:  # each vendor has its own
            if len(launches) > 1:
                for kernel, launch in launches.items():  # to find the one to blame
                    self._build({kernel: launch})
                return
            (launch,), info = launches.values(), self._driver.info
            raise ConfigError(
                f"the kernel for node {', '.join(map(repr, launch.nodes))} does not build "
                f"on {info.name} (driver {info.driver}): {error}"
            ) from error
        module, name = self._driver.load(binary), _digest(text)
        cache.write(_SHELF, (self._key, name), binary)
        for kernel in launches:
            self._by_kernel[kernel.name] = module
            cache.write(_SHELF, (self._key, kernel.name), name.encode())

    def _text(self, kernels: Sequence[Kernel]) -> str:
        return module_text(self._driver.prelude, kernels)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
