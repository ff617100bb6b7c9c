"""The C allocator of an agent actor."""

import ctypes
import platform

_TRIM_THRESHOLD, _TOP_PAD, _MMAP_THRESHOLD = -1, -2, -3


def keep_freed_memory() -> None:
    """Stop glibc from giving each tile's activations back to the kernel, to be faulted in again.

    It changes the whole process, so it is for processes that are distopt's own.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        if not mallopt(_MMAP_THRESHOLD, 256 << 20):
            mallopt(_MMAP_THRESHOLD, 32 << 20)  # the most that glibc took before 2.35
        mallopt(_TRIM_THRESHOLD, 512 << 20)
        mallopt(_TOP_PAD, 64 << 20)  # a thread's arena is trimmed by this, not by the threshold
