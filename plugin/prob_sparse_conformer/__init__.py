"""Fast speech recognition, and faster Conformer and E-Branchformer encoders for ESPnet and FunASR.

Every Python start-up imports this package, for the import hook, so it must not import torch.
"""

from prob_sparse_conformer.hosts.hook import register

TYPE_CHECKING = False  # `typing` itself would cost each start-up milliseconds
if TYPE_CHECKING:
    from prob_sparse_conformer.encoders.conformer import ProbSparseConformerEncoder
    from prob_sparse_conformer.encoders.e_branchformer import ProbSparseEBranchformerEncoder
    from prob_sparse_conformer.standalone.vocabulary import Transcript, Word
    from prob_sparse_conformer.transcriber import Transcriber, load

__all__ = [
    "ProbSparseConformerEncoder",
    "ProbSparseEBranchformerEncoder",
    "Transcriber",
    "Transcript",
    "Word",
    "load",
    "register",
]

_IMPORTED_ON_USE = {
    "ProbSparseConformerEncoder": "encoders.conformer",
    "ProbSparseEBranchformerEncoder": "encoders.e_branchformer",
    "Transcriber": "transcriber",
    "Transcript": "standalone.vocabulary",
    "Word": "standalone.vocabulary",
    "load": "transcriber",
}


def __getattr__(name: str) -> object:
    if name not in _IMPORTED_ON_USE:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from importlib import import_module

    return getattr(import_module(f"{__name__}.{_IMPORTED_ON_USE[name]}"), name)
