"""Keeping a process quick and small under glibc's allocator (see mallopt(3)). Others need nothing."""

import ctypes
import platform

_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_M_ARENA_MAX = -8


def tune(largest_array: int) -> None:
    """Before any thread is started. Arrays of up to that many bytes will reuse memory."""
    # Once it has freed a block this large, glibc keeps smaller ones for reuse. Until then it maps new pages
    # for every large array, which costs ingest a fifth of its CPU and makes a wide choice four times slower.
    bytes(largest_array)
    if _GLIBC:  # otherwise each thread keeps such blocks in an arena of its own, where nothing frees them
        _GLIBC.mallopt(_M_ARENA_MAX, 1)


def give_back() -> None:
    """Returns to the system the memory that is being kept for reuse."""
    if _GLIBC:
        _GLIBC.malloc_trim(0)
