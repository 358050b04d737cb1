"""CPU kernels: Numba with explicit vectors, run on PyTorch's own threads.

Numba compiles a kernel for this processor on first use and caches it on disk, so users need no
compiler. Kernels read raw addresses and check nothing: the caller of a kernel checks its shapes.
"""

import numba

# The kernels use Numba's typing, lowering and caching internals, which can change in any release.
# pyproject.toml has the same range, and CI tests both of its ends.
MIN_NUMBA, MAX_NUMBA = (0, 64), (0, 68)

if not MIN_NUMBA <= numba.version_info.short <= MAX_NUMBA:
    requirement = f"numba>=0.{MIN_NUMBA[1]},<0.{MAX_NUMBA[1] + 1}"
    raise ImportError(
        f"prob-sparse-conformer's CPU kernels are not tested on Numba {numba.__version__}; "
        f"run: pip install '{requirement}'"
    )
