"""Settings for a process that does nothing but serve. A library has no business making them."""

import ctypes
import gc

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_KEPT = 16 << 20


def tune_process() -> None:
    """Call this once everything has loaded."""
    # By default, malloc gives a large message's pages back at once, and the next one faults anew.
    libc = ctypes.CDLL(None)
    if hasattr(libc, "mallopt"):  # musl has none
        libc.mallopt(_M_MMAP_THRESHOLD, _KEPT // 4)
        libc.mallopt(_M_TRIM_THRESHOLD, _KEPT)
    gc.collect()
    gc.freeze()  # or each full collection would walk the libraries' objects, with requests waiting
