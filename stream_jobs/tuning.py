"""Settings of the whole process that suit a worker."""

import ctypes
import gc
import os

# glibc's M_TRIM_THRESHOLD, M_MMAP_THRESHOLD and M_ARENA_MAX.
_MALLOC_OPTIONS = {-1: 128 << 20, -3: 32 << 20, -8: 1}


def keep_freed_memory() -> None:
    """Each turn needs as much as the last, and new pages cost a fifth of the decoding.

    Call it before polars and pyarrow are imported, which read these variables.
    """
    os.environ.setdefault("_RJEM_MALLOC_CONF", "dirty_decay_ms:10000")
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        for option, value in _MALLOC_OPTIONS.items():
            mallopt(option, value)


def return_unused_memory() -> None:
    """Checkpoints and polls leave holes in the heap, which glibc would otherwise keep for good."""
    if malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        malloc_trim(0)


def collect_garbage_rarely() -> None:
    """The state is millions of objects with no cycles, which each full collection would walk."""
    gc.freeze()
    gc.set_threshold(50_000, 10, 100)
