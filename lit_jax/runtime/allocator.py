"""Keeps freed memory in the process, which makes steps on a CPU faster.

XLA asks for its scratch memory anew in every step. glibc hands large blocks back to the kernel at once, so each step
would fault all those pages in again. Merely keeping them is not enough: a few bytes left beside the freed block make it
too small for the next step's, and the process soon holds the scratch memory several times.
"""

import ctypes
import importlib.util
import os
import platform
import sys
import threading
import time

# Aligning a block cuts a few bytes off its end. In a thread's cache, they never rejoin it.
TUNABLES = "glibc.malloc.tcache_count=0"

_MXFAST, _TRIM_THRESHOLD, _MMAP_THRESHOLD, _ARENA_MAX = 1, -1, -3, -8  # from malloc.h
_LARGEST_KEPT = 2**31 - 1  # larger blocks still go back, which bounds what fragmentation can waste
_TRIM_SECONDS = 1.0
_HOLES, _HOLE_BYTES = 16, 2**27  # address space, which takes memory only once it is used


def restart_with_tunables() -> None:
    """Starts the command line again with `TUNABLES`, which glibc reads only at a program's start.

    Call it first of all. It does nothing within another program, or if the user has set GLIBC_TUNABLES.
    """
    program = sys.orig_argv[-len(sys.argv) :][0]
    ours = program == "lit_jax.main" or os.path.basename(program) == "lit-jax"
    if ours and _is_glibc_on_a_cpu() and not {"GLIBC_TUNABLES", "LIT_JAX_RESTARTED"} & os.environ.keys():
        added = {"GLIBC_TUNABLES": TUNABLES, "LIT_JAX_RESTARTED": "1"}  # glibc hides its own from privileged programs
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | added)


def keep_freed_memory() -> None:
    """Tunes malloc for the whole process, if it was started with `TUNABLES`. Call it before any thread starts."""
    if not _is_glibc_on_a_cpu() or TUNABLES not in os.environ.get("GLIBC_TUNABLES", ""):
        return
    libc = ctypes.CDLL(None)
    if libc.mallopt(_MMAP_THRESHOLD, _LARGEST_KEPT):  # glibc before 2.35 refuses
        libc.mallopt(_TRIM_THRESHOLD, -1)
        libc.mallopt(_MXFAST, 0)  # fast bins would hold those few bytes too
        libc.mallopt(_ARENA_MAX, 1)  # the other arenas map large blocks regardless
        _make_room_for_small_blocks(libc)
        threading.Thread(target=_give_back_idle_pages, args=(libc,), daemon=True).start()


def _give_back_idle_pages(libc: ctypes.CDLL) -> None:
    """Scratch memory is in use nearly all the time, so this finds only what compiling and saving have left behind."""
    while True:
        time.sleep(_TRIM_SECONDS)
        libc.malloc_trim(0)


def _is_glibc_on_a_cpu() -> bool:
    accelerated = any(map(importlib.util.find_spec, ("jax_plugins", "libtpu")))
    return platform.libc_ver()[0] == "glibc" and (not accelerated or os.environ.get("JAX_PLATFORMS") == "cpu")


def _make_room_for_small_blocks(libc: ctypes.CDLL) -> None:
    """Leaves holes low in the heap, which malloc fills first, so that the top holds nothing but scratch memory."""
    libc.malloc.restype = libc.realloc.restype = ctypes.c_void_p
    for block in [libc.malloc(ctypes.c_size_t(_HOLE_BYTES)) for _ in range(_HOLES)]:
        libc.realloc(ctypes.c_void_p(block), ctypes.c_size_t(1))  # the byte that stays keeps two holes from merging
