"""Settings for a process that does nothing but serve. A library has no business making them."""

import gc

_LARGE_MESSAGE = 8 << 20


def tune_process() -> None:
    """Call this once everything has loaded."""
    # malloc gives a freed block's pages back, and the next message faults them in anew, unless it
    # has seen a larger block freed before.
    bytes(_LARGE_MESSAGE)
    gc.collect()
    gc.freeze()  # or each full collection would walk the libraries' objects, with requests waiting
