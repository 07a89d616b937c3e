"""What both ends of a gRPC link to a shard agree on, beyond store.proto."""

import ctypes
import functools
import os
import platform

BLOB_SERVICE = "baton.v1.StoreBlobs"

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = -1, -2, -3  # From glibc's malloc.h.


@functools.cache
def reuse_freed_memory() -> None:
    """gRPC allocates afresh for every blob. Left alone, glibc gives that memory back, and faults it in again."""
    if platform.libc_ver()[0] != "glibc" or "MALLOC_TRIM_THRESHOLD_" in os.environ:
        return
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_M_MMAP_THRESHOLD, 32 << 20)
    mallopt(_M_TRIM_THRESHOLD, 512 << 20)
    mallopt(_M_TOP_PAD, 64 << 20)
