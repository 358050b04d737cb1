"""The rows that run an encoder in some other way: under autocast, compiled, or exported.

Each gets as many threads as PyTorch has, and otherwise its defaults.
"""

import hashlib
import os
import sys
import tempfile
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import prob_sparse_conformer
from prob_sparse_conformer.common.checks import require_onnx
from prob_sparse_conformer.engine.cuda import probe
from prob_sparse_conformer.engine.cuda_graphs import capture_graph
from prob_sparse_conformer.errors import ProbSparseError
from prob_sparse_conformer.evaluation.benchmark.encoders import FRAMES_PER_SECOND, Size
from prob_sparse_conformer.evaluation.measure import Job

Encoder = Callable[[Tensor, Tensor], Any]  # of features [B, frames, F] and lengths [B]
GRAPH = "encoder.onnx"


@dataclass(frozen=True)
class Graphs:
    """Exported graphs, kept between runs in directories that are named after what made them."""

    size: Size
    cache: Path

    def export_stock(self, base: str) -> Path:
        frames = 2 * FRAMES_PER_SECOND
        example = {
            "features": torch.zeros(1, frames, self.size.features),
            "lengths": torch.tensor([frames]),
        }
        axes = {"features": {0: "batch", 1: "frames"}, "lengths": {0: "batch"}}
        return self.trace_module(
            base, partial(self.size.build_encoder, base), example, dynamic_axes=axes
        )

    def trace_module(
        self, name: str, build: Callable[[], nn.Module], example: dict[str, Tensor], **options: Any
    ) -> Path:
        def write(path: Path) -> None:
            inputs, names = tuple(example.values()), list(example)
            with warnings.catch_warnings(), torch.no_grad():
                warnings.simplefilter("ignore")  # about the checks of sizes in the stock code
                torch.onnx.export(
                    build().eval(), inputs, str(path), input_names=names, dynamo=False, **options
                )

        return self._get_or_export(name, write)

    def quantize_graph(self, graph: Path, operators: Sequence[str] = ("MatMul",)) -> Path:
        """Convolutions stay in fp32, as in int8 they are slower."""
        from onnxruntime.quantization import quantize_dynamic

        options = {"op_types_to_quantize": list(operators), "use_external_data_format": True}
        name = graph.parent.name.removeprefix(f"{self.size.name}-").rpartition("-")[0]
        return self._get_or_export(f"{name}-int8", partial(quantize_dynamic, graph, **options))

    def export_plugin(self, int8: bool) -> Path:
        from prob_sparse_conformer.export.check import make_noise
        from prob_sparse_conformer.export.graphs import trace_dynamic_encoder
        from prob_sparse_conformer.export.int8 import quantize_graph
        from prob_sparse_conformer.export.outliers import choose_methods, measure_layers
        from prob_sparse_conformer.export.sessions import save_graph

        def write(path: Path) -> None:
            encoder = self.size.build_encoder("default")
            if int8:
                features = make_noise((5 * FRAMES_PER_SECOND, encoder.input_size), 0)
                layers = measure_layers(encoder, None, features)
                save_graph(
                    quantize_graph(self.export_plugin(int8=False), choose_methods(layers)), path
                )
            else:
                save_graph(trace_dynamic_encoder(encoder, None), path)

        # A checkout's code changes while its version does not.
        files = sorted(Path(prob_sparse_conformer.__file__).parent.rglob("*.py"))
        return self._get_or_export(
            "ours-int8" if int8 else "ours", write, *map(Path.read_text, files)
        )

    def _get_or_export(self, name: str, write: Callable[[Path], object], *origin: str) -> Path:
        versions = [version(package) for package in ("torch", self.size.library, "onnxruntime")]
        digest = hashlib.sha256(repr([self.size.conf, versions, origin]).encode()).hexdigest()
        directory = self.cache / f"{self.size.name}-{name}-{digest[:10]}"
        if not directory.exists():
            print(f"exporting to {directory}", file=sys.stderr)
            self.cache.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=self.cache) as scratch:
                (new := Path(scratch, "new")).mkdir()
                write(new / GRAPH)
                new.rename(directory)
        return directory / GRAPH


def build_autocast_encoder(graphs: Graphs, base: str, device: torch.device) -> Encoder:
    """The weights are cast once, as they are when autocast surrounds a whole loop."""
    encoder = graphs.size.build_encoder(base).to(device)
    for module in encoder.modules():
        if isinstance(module, nn.Linear | nn.Conv1d | nn.Conv2d):
            module.bfloat16()
    encoder.forward = torch.autocast(device.type, torch.bfloat16)(encoder.forward)
    return encoder


def build_compiled_encoder(graphs: Graphs, base: str, device: torch.device) -> Encoder:
    """The blocks share one compilation for each shape, which gives the fastest code soonest."""
    encoder = graphs.size.build_encoder(base).to(device)
    for block in encoder.encoders:
        block.compile(dynamic=False)
    return encoder


class ReplayedEncoder(nn.Module):
    """The compiled stock encoder as one CUDA graph, which is recorded for each new input."""

    def __init__(self, graphs: Graphs, base: str, device: torch.device) -> None:
        super().__init__()
        if device.type != "cuda":
            raise ProbSparseError("a CUDA graph needs an NVIDIA GPU")
        self.encoder: Any = build_compiled_encoder(graphs, base, device)
        self.inputs: Any = [None]

    def forward(self, features: Tensor, lengths: Tensor) -> None:
        if features is not self.inputs[0]:  # with `masks`, ESPnet does not read the lengths
            masks = torch.arange(features.size(1), device=lengths.device) >= lengths[:, None]
            self.inputs = features, lengths, masks
            step = partial(self.encoder, features, lengths, masks=masks)
            self.replay = capture_graph(step, features.device)
        self.replay()


def disable_triton(job: Job) -> Job:
    """`job` on a GPU's plain PyTorch path."""

    def run() -> None:
        before, os.environ[probe.SWITCH] = os.environ.get(probe.SWITCH, ""), "0"
        try:
            job()
        finally:
            os.environ[probe.SWITCH] = before

    return run


def load_in_onnx_runtime(graphs: Graphs, base: str, _: torch.device) -> Encoder:
    require_onnx("this row")
    session = create_onnx_session(graphs.quantize_graph(graphs.export_stock(base)))
    return _wrap_numpy_runtime(
        partial(session.run, None), [port.name for port in session.get_inputs()]
    )


def create_onnx_session(graph: Path) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # once a run has ended
    return onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])


def load_in_openvino(graphs: Graphs, base: str, _: torch.device) -> Encoder:
    require_onnx("this row")
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]  # it reports imports
    import openvino

    threads = {"INFERENCE_NUM_THREADS": torch.get_num_threads()}
    model = openvino.Core().compile_model(graphs.export_stock(base), "CPU", threads)
    run = partial(model, share_outputs=True)
    return _wrap_numpy_runtime(run, [port.any_name for port in model.inputs])


def load_plugin_graph(graphs: Graphs, int8: bool) -> Encoder:
    require_onnx("this row")
    from prob_sparse_conformer.export.sessions import Session

    return Session(graphs.export_plugin(int8))


def _wrap_numpy_runtime(run: Callable[[dict[str, Any]], Any], inputs: list[str]) -> Encoder:
    """A graph that never reads the lengths has no input for them."""

    def encode(features: Tensor, lengths: Tensor) -> Any:
        arrays = {"features": features.numpy(), "lengths": lengths.numpy()}
        return run({name: arrays[name] for name in inputs})

    return encode


PEERS = {
    "stock-autocast": build_autocast_encoder,
    "stock-compiled": build_compiled_encoder,
    "stock-graph": ReplayedEncoder,
    "stock-onnx-int8": load_in_onnx_runtime,
    "stock-openvino": load_in_openvino,
}
EXPORTED = {"onnx": False, "onnx-int8": True}  # our graphs, and whether each is int8
GRAPH_ROWS = ("stock-onnx-int8", "stock-openvino", *EXPORTED)  # the rows that run outside PyTorch
