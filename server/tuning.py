"""Settings for a process that does nothing but serve. A library has no business making them."""

import gc

from stageline.common.memory import reuse_freed_pages


def tune_process() -> None:
    """Call this once everything has loaded."""
    reuse_freed_pages()
    gc.collect()
    gc.freeze()  # or each full collection would walk the libraries' objects, with requests waiting
