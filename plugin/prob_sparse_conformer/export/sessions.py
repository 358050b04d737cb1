"""The exported graphs in ONNX Runtime, behind the interfaces of the PyTorch modules."""

from pathlib import Path

import onnx_ir as ir
import onnxruntime
import torch
from onnxruntime.capi import onnxruntime_pybind11_state as runtime_errors
from torch import Tensor

from prob_sparse_conformer.errors import ModelError
from prob_sparse_conformer.export.description import JOINT, PREDICTOR
from prob_sparse_conformer.features.pipeline import MIN_INPUT_SECONDS, Features

MAX_INLINE_BYTES = 2**28  # while it loads a graph, ONNX Runtime holds several copies of it
LARGE_BYTES = 2**30
LOAD_ERRORS = (
    runtime_errors.Fail,
    runtime_errors.InvalidArgument,
    runtime_errors.InvalidGraph,
    runtime_errors.InvalidProtobuf,
    runtime_errors.RuntimeException,
)


def save_graph(graph: ir.Model, path: Path) -> None:
    """Save in one file if the graph is small, and otherwise with its weights in `NAME.data`."""
    weights = path.with_name(f"{path.name}.data")
    weights.unlink(missing_ok=True)
    values = (x for subgraph in graph.graphs() for x in subgraph.initializers.values())
    size = sum(value.const_value.nbytes for value in values if value.const_value is not None)
    ir.save(graph, path, external_data=weights.name if size > MAX_INLINE_BYTES else None)


class Session:
    """One graph on the CPU, with as many threads as PyTorch has unless told otherwise.

    With `prepack`, it keeps a second copy of the weights, which speeds up short inputs. `sizes`
    fixes the graph's named dynamic sizes.
    """

    def __init__(
        self, graph: Path | bytes, threads: int | None = None, prepack: bool = True, **sizes: int
    ) -> None:
        options = onnxruntime.SessionOptions()
        options.enable_mem_pattern = bool(sizes)  # with dynamic sizes it only doubles the buffers
        options.add_session_config_entry("session.disable_prepacking", str(int(not prepack)))
        options.intra_op_num_threads = threads or torch.get_num_threads()
        options.add_session_config_entry("session.force_spinning_stop", "1")  # PyTorch runs next
        for name, size in sizes.items():
            options.add_free_dimension_override_by_name(name, size)
        try:
            self.session = onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
        except LOAD_ERRORS as error:
            raise ModelError(f"ONNX Runtime cannot load the graph: {error}") from error
        self.shapes = {port.name: port.shape for port in self.session.get_inputs()}
        self.outputs = [port.name for port in self.session.get_outputs()]

    def __call__(self, *inputs: Tensor) -> dict[str, Tensor]:
        feed = {name: value.numpy() for name, value in zip(self.shapes, inputs, strict=True)}
        results = map(torch.from_numpy, self.session.run(None, feed))
        return dict(zip(self.outputs, results, strict=True))


class ExportedFeatures(Features):
    """Its `frontend` is the graph, which also scales, slices and normalises the recording."""

    @classmethod
    def load(cls, graph: Path, sample_rate: int, hop: int) -> "ExportedFeatures":
        session = Session(graph)

        def frontend(samples: Tensor, _: Tensor) -> tuple[Tensor, Tensor]:
            features = session(samples[0])["features"]
            return features[None], torch.tensor([len(features)])

        return cls(frontend, None, sample_rate, hop, session.session.get_outputs()[0].shape[1])

    def __call__(self, samples: Tensor) -> Tensor:
        if len(samples) < MIN_INPUT_SECONDS * self.sample_rate:
            return samples.new_zeros(0, self.size)
        return self.frontend(samples[None], torch.tensor([len(samples)]))[0][0]


class EncoderSessions:
    """A long recording gains nothing from packed weights, so a large model runs it without them."""

    def __init__(self, graph: Path) -> None:
        weights = graph.with_name(f"{graph.name}.data")
        self.graph, self.is_large = graph, weights.exists() and weights.stat().st_size > LARGE_BYTES
        self._sessions = {} if self.is_large else {True: Session(graph)}

    def get_session(self, is_long: bool) -> Session:
        prepack = not (self.is_large and is_long)
        if prepack not in self._sessions:
            self._sessions.clear()
            self._sessions[prepack] = Session(self.graph, prepack=prepack)
        return self._sessions[prepack]


class ExportedTransducer:
    """A `Transducer`. Its steps are too small to share among threads."""

    def __init__(self, directory: Path) -> None:
        self.predictor = Session(directory / PREDICTOR, threads=1)
        self.joint = Session(directory / JOINT, threads=1)

    def project(self, encoded: Tensor) -> Tensor:
        return encoded  # the joint's graph does that

    def predict(self, labels: Tensor, state: Tensor | None) -> tuple[Tensor, Tensor]:
        if state is None:
            state = torch.zeros(len(labels), *self.predictor.shapes["state"][1:])
        outputs = self.predictor(labels, state)
        return outputs["predicted"], outputs["next_state"]

    def join(self, projected: Tensor, predicted: Tensor) -> Tensor:
        return self.joint(projected, predicted[:, 0])["logits"]
