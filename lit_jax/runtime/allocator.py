"""Keeps freed memory in the process, which makes steps on a CPU faster.

XLA asks for its scratch memory anew in every step. glibc hands large blocks back to the kernel at once, so each step
would fault all those pages in again.
"""

import ctypes
import importlib.util
import os
import platform

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _ARENA_MAX = -1, -3, -8  # from malloc.h
_LARGEST_KEPT = 2**31 - 1  # larger blocks still go back, which bounds what fragmentation can waste


def keep_freed_memory() -> None:
    """Changes the whole process, so it is for programs to call before JAX starts its threads, and not for a library."""
    accelerated = any(map(importlib.util.find_spec, ("jax_plugins", "libtpu")))
    if platform.libc_ver()[0] != "glibc" or (accelerated and os.environ.get("JAX_PLATFORMS") != "cpu"):
        return
    mallopt = ctypes.CDLL(None).mallopt
    if mallopt(_MMAP_THRESHOLD, _LARGEST_KEPT):  # glibc before 2.35 refuses
        mallopt(_TRIM_THRESHOLD, -1)
        mallopt(_ARENA_MAX, 1)  # the other arenas map large blocks regardless
