"""Pages of memory on Linux: huge ones for weights and large outputs, none for a read checkpoint."""

import ctypes
import mmap
import os
import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from prob_sparse_conformer.common.slicing import ceil_div, round_up

# It has eight bytes a page, of which the top three bits say where the page is.
PAGE_MAP = Path("/proc/self/pagemap")
TOP_BYTE = 7 if sys.byteorder == "little" else 0
IN_MEMORY_FROM_FILE = 0b101
MIN_RELEASED_BYTES = 2**20
MIN_HUGE_BYTES = 2**22
CPU = torch.device("cpu")
ARENA_BYTES = 2**26
CACHE_LINE = 64


class _HugePageAllocator:
    """A bump allocator over arenas, each of which is freed with its last tensor."""

    def __init__(self) -> None:
        self.lock, self.used = threading.Lock(), 0
        self.pages: Callable[[], mmap.mmap | None] = lambda: None

    def allocate(self, words: int) -> Tensor:
        size = round_up(4 * words, CACHE_LINE)
        with self.lock:
            pages = self.pages()
            if pages is None or self.used + size > len(pages):
                pages = mmap.mmap(-1, round_up(size, ARENA_BYTES), flags=mmap.MAP_PRIVATE)
                with suppress(OSError):  # the kernel has none
                    pages.madvise(mmap.MADV_HUGEPAGE)
                self.pages, self.used = weakref.ref(pages), 0
            start, self.used = self.used, self.used + size
        return torch.frombuffer(pages, dtype=torch.int32, count=words, offset=start)


_huge_pages = _HugePageAllocator()


def allocate_words(count: int) -> Tensor:
    """An int32 tensor on huge pages, right after the last one. Both make it quicker to read."""
    if not hasattr(mmap, "MADV_HUGEPAGE"):
        return torch.empty(count, dtype=torch.int32, device="cpu")
    return _huge_pages.allocate(count)


def allocate_floats(*shape: int) -> Tensor:
    """A large one asks for huge pages, as NumPy's arrays do: fresh small ones are slow to map."""
    tensor = torch.empty(shape, dtype=torch.float32, device=CPU)
    if tensor.nbytes >= MIN_HUGE_BYTES and hasattr(mmap, "MADV_HUGEPAGE"):
        _madvise(_get_whole_pages(tensor), mmap.MADV_HUGEPAGE)
    return tensor


def _get_whole_pages(tensor: Tensor) -> range:
    start = tensor.data_ptr()
    return range(ceil_div(start, mmap.PAGESIZE), (start + tensor.nbytes) // mmap.PAGESIZE)


def _madvise(pages: range, advice: int) -> None:
    start, size = pages.start * mmap.PAGESIZE, len(pages) * mmap.PAGESIZE
    ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), advice)


def release_file_pages(tensor: Tensor) -> None:
    """On Linux, unmap the pages of a tensor that are an unchanged copy of a file's.

    The tensor keeps its values, since reading it maps them again. Any other tensor is left alone.
    """
    if not (tensor.is_cpu and tensor.is_contiguous() and tensor.nbytes >= MIN_RELEASED_BYTES):
        return
    pages = _get_whole_pages(tensor)
    with suppress(OSError), PAGE_MAP.open("rb") as page_map:
        flags = os.pread(page_map.fileno(), 8 * len(pages), 8 * pages.start)[TOP_BYTE::8]
        if len(flags) == len(pages) and all(
            flag >> 5 == IN_MEMORY_FROM_FILE for flag in set(flags)
        ):
            _madvise(pages, mmap.MADV_DONTNEED)


@cache
def raise_mmap_threshold() -> None:
    """Stop glibc from returning each layer's buffers to the system, only to fault them in again.

    It keeps up to twice the largest block under 32 MiB that it has seen freed (see mallopt(3)).
    """
    torch.empty(31 * 2**20, dtype=torch.uint8, device="cpu")
