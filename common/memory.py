"""Keeps large messages and results from costing a page fault for every 4 KiB."""

_LARGE = 8 << 20


def reuse_freed_pages() -> None:
    """Once is enough for a process, which then keeps up to twice that much of what it frees.

    malloc gives a freed block's pages back, and the next one faults them in anew, unless it
    has seen a larger block freed before. Many programs have that happen anyway.
    """
    bytes(_LARGE)
