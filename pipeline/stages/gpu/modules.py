"""Compiled kernels, in memory and on disk.

Starting a compiler costs more than a kernel does, so all that a program lacks are built as one
module where that works. The cache keeps each module, and for each kernel the name of a module that
has it.
"""

import hashlib
from collections.abc import Iterable, Sequence
from contextlib import suppress

from stageline.common.errors import ConfigError
from stageline.pipeline.core import cache
from stageline.pipeline.kernels.codegen.dialects import module_text
from stageline.pipeline.kernels.program import Kernel, Launch
from stageline.pipeline.stages.gpu.driver import Driver, Module

_CACHE_FOLDER = "kernels"


class Modules:
    """The compiled kernels of one device."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._key = driver.info.name, driver.info.driver, driver.compiler, _digest(self._text([]))
        self._by_kernel: dict[str, Module] = {}
        self._by_name: dict[str, Module] = {}

    def provide(self, launches: Iterable[Launch]) -> None:
        """Build ahead. If that fails, `module_for` finds out which kernels are to blame."""
        kernels = dict.fromkeys(each.kernel for each in launches)
        lacking = [kernel for kernel in kernels if not self._has(kernel)]
        if len(lacking) > 1 and not self._driver.builds_singly:
            with suppress(Exception):
                self._keep(lacking, self._driver.compile(self._text(lacking)))

    def module_for(self, launch: Launch) -> Module:
        if not self._has(kernel := launch.kernel):
            try:
                binary = self._driver.compile(self._text([kernel]))
            except Exception as error:  # each vendor has its own
                info = self._driver.info
                raise ConfigError(
                    f"the kernel for node {', '.join(map(repr, launch.nodes))} does not build "
                    f"on {info.name} (driver {info.driver}): {error}"
                ) from error
            self._keep([kernel], binary)
        return self._by_kernel[kernel.name]

    def _has(self, kernel: Kernel) -> bool:
        return kernel.name in self._by_kernel or self._recall(kernel)

    def _recall(self, kernel: Kernel) -> bool:
        name = (cache.read(_CACHE_FOLDER, (self._key, kernel.name)) or b"").decode()
        if (
            name
            and name not in self._by_name
            and (binary := cache.read(_CACHE_FOLDER, (self._key, name)))
        ):
            with suppress(Exception):  # a driver may refuse what an older one made
                self._by_name[name] = self._driver.load(binary)
        if name in self._by_name:
            self._by_kernel[kernel.name] = self._by_name[name]
        return name in self._by_name

    def _keep(self, kernels: Sequence[Kernel], binary: bytes) -> None:
        module, name = self._driver.load(binary), _digest(self._text(kernels))
        cache.write(_CACHE_FOLDER, (self._key, name), binary)
        for kernel in kernels:
            self._by_kernel[kernel.name] = module
            cache.write(_CACHE_FOLDER, (self._key, kernel.name), name.encode())

    def _text(self, kernels: Sequence[Kernel]) -> str:
        return module_text(self._driver.prelude, kernels)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
