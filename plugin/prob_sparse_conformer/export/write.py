"""Export a loaded model to a directory."""

from collections import Counter
from collections.abc import Collection, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from math import ceil
from pathlib import Path

import onnx_ir as ir

from prob_sparse_conformer.attention.options import SparseOptions
from prob_sparse_conformer.audio.recordings import Recording
from prob_sparse_conformer.common.checks import require
from prob_sparse_conformer.errors import OptionError
from prob_sparse_conformer.export import check, graphs, npu
from prob_sparse_conformer.export.audit import audit_graph
from prob_sparse_conformer.export.description import (
    ENCODER,
    FEATURES,
    JOINT,
    PREDICTOR,
    Description,
)
from prob_sparse_conformer.export.features import build_features_graph
from prob_sparse_conformer.export.frontend import write_frontend
from prob_sparse_conformer.export.int8 import quantize_accurately
from prob_sparse_conformer.export.outliers import Method
from prob_sparse_conformer.export.paraformer import write_paraformer
from prob_sparse_conformer.export.sessions import save_graph
from prob_sparse_conformer.export.standalone import find_joiner, write_script
from prob_sparse_conformer.features.pipeline import MIN_INPUT_SECONDS
from prob_sparse_conformer.models.model import Model
from prob_sparse_conformer.storage.staging import stage_directory

MAX_STATIC_FRAMES = 2048  # encoder frames; a static graph's masks grow with their square
MIN_EXACT_FRAMES = 512  # options that approximate on fewer cannot be SenseVoice's default
SIMULATION = "simulated 8-bit encoder"


@dataclass(frozen=True)
class Report:
    errors: dict[str, float]  # against PyTorch, by the graph that was checked
    operators: list[str]  # of the encoder
    sample_count: int
    methods: Counter[Method | None]  # the number of layers per int8 method; None is fp32


def export_model(
    model: Model,
    destination: Path,
    *,
    int8: bool = False,
    frames: int | None = None,
    banned: Collection[str] = (),
    calibration: Sequence[Recording] = (),
    overwrite: bool = False,
) -> Report:
    """Write `model`, which is on the CPU. With `frames`, its encoder is a static graph for NPUs.

    The directory appears only once its graphs have passed the audit and matched PyTorch.
    """
    model = _include_prompt(model) if model.prompts else model
    encoder, errors, sample_count = model.encoder, {}, 0
    methods = Counter[Method | None]()
    model.require_convertible("export")
    precision = "int8" if int8 else "fp32"
    if encoder.options.precision not in ("auto", "fp32", precision):
        raise OptionError(
            f"precision {encoder.options.precision} does not apply to an export, which is fp32, "
            "or int8 with --int8; set precision to auto"
        )
    if frames is not None:
        _require_static(model, frames, int8)
    features, source = model.features, model.directory
    joiner = find_joiner(model.vocabulary, source.toolkit)
    sources = [source.config_path, source.weights_path, *(clip.path for clip in calibration)]
    with stage_directory(destination, "export", overwrite, sources) as directory:

        def save_audited(graph: ir.Model, name: str, is_static: bool = bool(frames)) -> list[str]:
            operators = audit_graph(graph, name, banned, for_npu=is_static)
            save_graph(graph, directory / name)
            return operators

        save_graph(build_features_graph(features), directory / FEATURES)  # for a CPU: no audit
        errors["features"] = check.check_features(features, directory / FEATURES)
        if frames is None:
            graph = graphs.trace_dynamic_encoder(encoder, model.ctc)
        else:
            graph = graphs.trace_static_encoder(encoder, model.ctc, frames)
        operators = save_audited(graph, ENCODER)
        del graph  # it holds a copy of the weights
        # int8 is too coarse to show a small fault, so the graph is first checked in fp32.
        errors["fp32 encoder"] = check.check_encoder(model, directory / ENCODER, frames)
        if int8:
            graph, errors["int8 encoder"], methods = quantize_accurately(model, directory / ENCODER)
            operators = save_audited(graph, ENCODER)
        if frames is not None:
            sample_count = npu.write_samples(model, frames, calibration, directory / "samples")
            graph = npu.simulate_quantization(directory / ENCODER)
            errors[SIMULATION] = check.measure_speech_error(model, graph, directory, frames)
        if model.transducer is not None:
            save_audited(graphs.trace_predictor(model.transducer), PREDICTOR)
            save_audited(graphs.trace_joint(model.transducer, encoder.output_size()), JOINT)
            errors["transducer"] = check.check_transducer(model, directory)
        if "paraformer" in model.heads:  # the token count varies, so these run on a CPU
            errors |= write_paraformer(
                model, directory, partial(save_audited, is_static=False), int8
            )

        config = write_frontend(model, directory)
        Description(
            options=replace(encoder.options, precision="auto"),
            precision=precision,
            frames=frames,
            stride=encoder.subsampling,
            min_frames=encoder.min_frames,
            heads=encoder.config.attention_heads,
            decoders=list(model.heads),
            blank=model.vocabulary.blank,
            unspoken=sorted(model.vocabulary.special),
            toolkit=source.toolkit,
            config=config,
            durations=list(source.durations),
            sample_rate=features.sample_rate,
            hop=features.hop,
            min_samples=ceil(MIN_INPUT_SECONDS * features.sample_rate),
            joiner=joiner,
            fills_gaps=model.fills_gaps,
            auto_dense_below=encoder.resolve_options(SparseOptions()).dense_below,
            prompt_frames=encoder.config.prompt_frames,
            files=sorted(path.name for path in directory.iterdir() if path.is_file()),
        ).write(directory)
        write_script(directory)  # not among its `files`, since the package's commands never run it
    return Report(errors, operators, sample_count, methods)


def _include_prompt(model: Model) -> Model:
    """SenseVoice with its prompt as the encoder's input layer, and with exact attention."""
    options = model.encoder.options
    if not options.is_exact_at(MIN_EXACT_FRAMES):
        raise OptionError("an export of SenseVoice has exact attention; use --preset exact")
    encoder = deepcopy(model.encoder, {id(x): x for x in model.encoder.parameters()})
    encoder.embed = model.prompts[model.language]
    encoder.options = replace(options, sparse_rate=1.0, max_context=None)
    return replace(model, encoder=encoder, prompts={})


def _require_static(model: Model, frames: int, int8: bool) -> None:
    if int8:
        raise OptionError(
            "an NPU graph cannot be int8: its toolchain quantises it, from the samples beside it"
        )
    low, high = model.encoder.min_frames, MAX_STATIC_FRAMES * model.encoder.subsampling
    require("frames", frames, low <= frames <= high, f"from {low} to {high} for this model")
