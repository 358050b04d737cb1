"""The graphs of a Paraformer's predictor and decoder. Each takes one utterance."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch

from prob_sparse_conformer.decoding.paraformer import compute_logits, predict_weights
from prob_sparse_conformer.export import check, outliers
from prob_sparse_conformer.export.description import DECODER, PREDICTOR
from prob_sparse_conformer.export.exporter import Exporter, Function, Port
from prob_sparse_conformer.export.int8 import quantize_graph
from prob_sparse_conformer.export.sessions import Session
from prob_sparse_conformer.models.model import Model
from prob_sparse_conformer.models.probes import compute_probe_features, compute_relative_error

PORT_NAMES = {PREDICTOR: ["encoded", "weights"], DECODER: ["encoded", "embeddings", "logits"]}


@torch.no_grad()
def write_paraformer(
    model: Model, directory: Path, save: Callable[[ir.Model, str], object], int8: bool
) -> dict[str, float]:
    """Write both graphs with `save`, and return their errors on the probe clip."""
    features = compute_probe_features(model)
    inputs = check.pad_features(features, len(features))
    [encoded] = check.compute_expected_outputs(model, *inputs)["encoded"]
    predictor, decoder, errors = model.network["predictor"], model.network["decoder"], {}

    def save_checked(graph: ir.Model, name: str, precision: str, run: Any, *inputs: Any) -> None:
        save(graph, name)
        [actual] = Session(directory / name)(*inputs).values()
        error, subject = compute_relative_error(actual, run(*inputs)), Path(name).stem
        subject = f"{precision} {subject}"
        errors[subject] = check.require_within(error, precision, f"the {subject}")

    run_decoder, decoder_inputs = partial(compute_logits, decoder), [encoded, encoded[::3].clone()]
    for name, run, probes in (
        (PREDICTOR, partial(predict_weights, predictor), [encoded]),
        (DECODER, run_decoder, decoder_inputs),
    ):
        ports = [Port([None, encoded.size(1)])] * len(probes)
        graph = Exporter().export(Function(run, ports, [predictor, decoder]))
        values = *graph.graph.inputs, *graph.graph.outputs
        for value, port_name in zip(values, PORT_NAMES[name], strict=True):
            value.name = port_name
        save_checked(graph, name, "fp32", run, *probes)
    if int8:  # the predictor stays in fp32, since a small error can change the token count
        with outliers.LayerObserver() as observer:
            run_decoder(*decoder_inputs)
        graph = quantize_graph(directory / DECODER, outliers.choose_methods(observer.candidates))
        save_checked(graph, DECODER, "int8", run_decoder, *decoder_inputs)
    return errors
