"""Settings of glibc's allocator, under which a CPU step reuses its memory. Other C libraries are left alone."""

import ctypes
import platform

_MAX_FAST_BIN, _TRIM_THRESHOLD, _MMAP_THRESHOLD = 1, -1, -3  # from malloc.h
_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def tune_heap() -> None:
    """This holds for the whole process.

    By default, small free blocks are never joined to their neighbours, so the holes that tensors leave are a few
    bytes too small for the next ones; and the top of the heap goes back to the system, to be faulted in again.
    """
    if _GLIBC:
        for setting, value in {_MAX_FAST_BIN: 0, _TRIM_THRESHOLD: 2**30, _MMAP_THRESHOLD: 2**25}.items():
            _GLIBC.mallopt(setting, value)
        _GLIBC.malloc_trim(0)  # the heaps of the threads that loaded the model are never used again
