"""`AutoModel.export()`, for a FunASR model that has our encoder or our attention."""

from pathlib import Path
from typing import Any

from prob_sparse_conformer.common.checks import require_choice, require_known
from prob_sparse_conformer.errors import OptionError
from prob_sparse_conformer.export.nodes import OPSET
from prob_sparse_conformer.export.write import export_model
from prob_sparse_conformer.hosts.funasr.view import copy_model

FIXED_OPTIONS = {"type": "onnx", "opset_version": OPSET, "device": "cpu"}
OPTIONS = ("output_dir", "quantize", "frames", "overwrite", *FIXED_OPTIONS)


def export(auto_model: Any, **options: Any) -> str:
    """Write what `prob-sparse export` writes, from the weights in memory, and return its path."""
    require_known(options, OPTIONS)
    for name, value in FIXED_OPTIONS.items():
        require_choice(name, options.get(name, value), [value])
    model = copy_model(auto_model.model, auto_model.kwargs)
    directory = auto_model.kwargs.get("model_path")
    int8, frames = bool(options.get("quantize")), options.get("frames")
    if not (options.get("output_dir") or directory):
        raise OptionError("this model was not loaded from a directory; pass output_dir to export")
    name = "onnx-npu" if frames else "onnx-int8" if int8 else "onnx"
    destination = Path(options.get("output_dir") or Path(directory, name))
    export_model(
        model, destination, int8=int8, frames=frames, overwrite=bool(options.get("overwrite"))
    )
    return str(destination)
