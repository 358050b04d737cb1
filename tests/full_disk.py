"""Simulate a full disk."""

import resource
from contextlib import contextmanager


@contextmanager
def limit_file_size(max_bytes):
    """Within the block, writing beyond `max_bytes` of any file raises "File too large"."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
