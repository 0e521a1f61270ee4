"""Files in memory, mapped so that they can have huge pages."""

import ctypes
import mmap
import os

HUGE_PAGE = 2 << 20
# Linux's numbers, since Python lacks names for most of them.
MADV_HUGEPAGE, MADV_POPULATE_WRITE, MADV_COLLAPSE, MAP_FIXED = 14, 23, 25, 0x10

_libc = ctypes.CDLL(None, use_errno=True)
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
_libc.mmap.restype = ctypes.c_void_p


def memory_file(name: str) -> int:
    """A descriptor. It asks libc, since conda's Python is built without `os.memfd_create`."""
    close_on_exec = 1
    descriptor: int = _libc.memfd_create(name.encode(), close_on_exec)
    if descriptor < 0:
        raise _last_error()
    return descriptor


def map_file(descriptor: int, *, writable: bool) -> memoryview:
    """All of it, from the edge of a huge page, for as long as the view lives."""
    size, no_reserve = os.fstat(descriptor).st_size, 0x4000
    # The file is laid over a range of addresses that Python has mapped, and so will unmap.
    room = mmap.mmap(-1, size + HUGE_PAGE, flags=mmap.MAP_SHARED | no_reserve)
    start = ctypes.addressof(ctypes.c_char.from_buffer(room))
    address, rights = start + -start % HUGE_PAGE, mmap.PROT_READ | (mmap.PROT_WRITE if writable else 0)
    if _libc.mmap(address, size, rights, mmap.MAP_SHARED | MAP_FIXED, descriptor, 0) != address:
        raise _last_error()
    _libc.madvise(address, size, MADV_HUGEPAGE)
    view = memoryview(room)[address - start :][:size]
    return view if writable else view.toreadonly()


def make_huge(address: int) -> None:
    """Asks for a huge page there, and keeps its bytes. Most systems give shared memory none unasked.

    If Linux is older than 6.1, or has none to spare, the range stays in small pages.
    """
    _libc.madvise(address, mmap.PAGESIZE, MADV_POPULATE_WRITE)  # an empty range cannot be collapsed
    _libc.madvise(address, HUGE_PAGE, MADV_COLLAPSE)


def _last_error() -> OSError:
    return OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
