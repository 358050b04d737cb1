"""Compare dense and sparse attention on your own speech: errors, speed and memory."""

import argparse
import sys
from contextlib import redirect_stdout
from dataclasses import replace
from itertools import count, islice
from pathlib import Path
from typing import Any

from prob_sparse_conformer.cli import (
    add_allow_pipes,
    make_count_parser,
    model_arguments,
    parse_points,
)
from prob_sparse_conformer.cli.output import print_warning
from prob_sparse_conformer.errors import OptionError

MAX_REASONS_SHOWN = 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "data",
        metavar="DATA",
        type=Path,
        help="a manifest, a directory with wav.scp and text, or a LibriSpeech or AISHELL-1 split",
    )
    add_allow_pipes(parser)
    parser.add_argument("--model", required=True, help=model_arguments.MODEL_HELP)
    model_arguments.add_sparse_options(parser)
    model_arguments.add_run_options(parser)
    model_arguments.add_search_options(parser)
    parser.add_argument(
        "--sweep",
        metavar="OPTION=A,B,C",
        type=parse_sweep,
        action="append",
        default=[],
        help="try each value of an option; repeat it for every combination",
    )
    parser.add_argument(
        "--max-loss",
        metavar="POINTS",
        type=parse_points,
        default=0.5,
        help="the maximum acceptable loss, in percentage points (default: 0.5)",
    )
    parser.add_argument("--stock", action="store_true", help="add a row for the unpatched toolkit")
    parser.add_argument(
        "--metric",
        type=str.upper,
        choices=("WER", "CER"),
        help="what is compared (default: CER for unspaced scripts such as Chinese, else WER)",
    )
    parser.add_argument(
        "--limit",
        metavar="N",
        type=make_count_parser(1),
        help="use only N utterances, evenly spread",
    )
    parser.add_argument(
        "--out",
        metavar="DIR",
        type=Path,
        help="where the table, texts and plot go (default for a sweep: a new evaluation-N)",
    )
    parser.add_argument(
        "--overwrite", action="store_true", help="replace DIR, if evaluate wrote it"
    )


def parse_sweep(text: str) -> tuple[str, list[Any]]:
    name, _, values = text.partition("=")
    if not all(value.strip() for value in values.split(",")):
        raise argparse.ArgumentTypeError(f"{text!r} is not like sparse_rate=0.1,0.25,0.5")
    settings = [model_arguments.parse_setting(f"{name}={value}") for value in values.split(",")]
    return name.strip(), [value for _, value in settings]


def run(args: argparse.Namespace) -> int:
    from prob_sparse_conformer.audio.corpora import read_corpus, sample_evenly
    from prob_sparse_conformer.storage.staging import require_replaceable, stage_directory

    corpus, sweep, out = read_corpus(args.data, args.allow_pipes), dict(args.sweep), args.out
    if len(sweep) < len(args.sweep):
        raise OptionError("an option is swept twice; give all its values in one --sweep")
    if out is None and sweep:
        out = next(path for n in count(1) if not (path := Path(f"evaluation-{n}")).exists())
    inputs = [args.data, Path(args.model).expanduser()]
    inputs += filter(None, (args.decode_config, args.lm))
    inputs += {utterance.audio.parent for utterance in corpus.utterances}
    corpus = replace(corpus, utterances=sample_evenly(corpus.utterances, args.limit))
    if out:
        require_replaceable(out, "evaluate", args.overwrite, inputs)

    from prob_sparse_conformer.decoding.boosting import create_booster
    from prob_sparse_conformer.decoding.options import DecodingOptions
    from prob_sparse_conformer.evaluation import decoding, measure, results, settings
    from prob_sparse_conformer.evaluation.run import AnyRecognizer, evaluate
    from prob_sparse_conformer.evaluation.scoring import MIN_UTTERANCES, choose_metric
    from prob_sparse_conformer.evaluation.stock import build_stock_recognizer
    from prob_sparse_conformer.models.model import Model

    is_transcribed = all(utterance.is_transcribed for utterance in corpus.utterances)
    decoder, search = model_arguments.resolve_search(args)
    if args.device == "auto" and "int8" in sweep.get("precision", ()):
        args.device = "cpu"  # only a CPU has it, and all rows share a device
    with redirect_stdout(sys.stderr):  # the toolkits print
        model = model_arguments.load_runnable(args)
        device = model.device
        booster = create_booster(
            model.vocabulary, args.hotwords, args.hotword_weight, print_warning
        )
        decoding_options = DecodingOptions(booster, toolkit_options=search)
        if isinstance(model, Model):
            options = settings.expand_sweep(model.encoder, sweep)
            recognizers = settings.build_recognizers(model, decoder, options, decoding_options)
            count_frames = settings.create_frame_counter(model, recognizers[settings.DENSE])
            contenders: dict[str, AnyRecognizer] = dict(recognizers)
            if args.stock:
                if decoder == "auto":
                    decoder = next(iter(model.decoders))
                contenders[settings.STOCK] = build_stock_recognizer(model, decoder, search)
            evaluation = evaluate(corpus, contenders, count_frames, device)
        elif sweep or args.stock or not is_transcribed:
            raise OptionError(
                "an exported model's options are fixed; --sweep, --stock and speech without "
                "transcripts need its source model"
            )
        else:
            options, name = {}, f"onnx {model.description.precision}"
            evaluation = evaluate(
                corpus, {name: model.recognizer(decoder, decoding_options)}, None, device
            )
            evaluation.runs[name].peak_mib = 0  # PyTorch cannot see what ONNX Runtime holds
    for key, reason in islice(evaluation.skip_reasons.items(), MAX_REASONS_SHOWN):
        print(f"prob-sparse: left out {key}: {reason}", file=sys.stderr)
    for key, warnings in islice(evaluation.warnings.items(), MAX_REASONS_SHOWN):
        print(f"prob-sparse: warning: {key}: {'; '.join(warnings)}", file=sys.stderr)

    metric = args.metric or choose_metric(evaluation.references)
    rows = results.summarize_runs(evaluation, options, metric, str(device), args.hotwords)
    seconds = evaluation.seconds
    faults = f"; {len(evaluation.skip_reasons)} left out" if evaluation.skip_reasons else ""
    if evaluation.warnings:
        faults += f"; speech may be missing from {len(evaluation.warnings)}"
    print(f"{len(seconds)} utterances, {sum(seconds) / 60:.1f} minutes{faults}")
    if not is_transcribed:
        print("With no transcripts, any difference from the text of dense counts as an error")
    if search:
        print(decoding.describe_search(search))
    resident = measure.get_resident_peak_mib()
    memory = f"; this process peaked at {resident:.0f} MiB" if resident else ""
    print(f"{measure.describe_hardware(device)}{memory}\n\n{results.format_rows(rows)}\n")
    if len(rows) > 1:
        print(results.format_verdict(rows, args.max_loss))
        if len(seconds) < MIN_UTTERANCES:
            print(f"Under {MIN_UTTERANCES} utterances, a test set is too small to trust.")
    if out:
        with stage_directory(out, "evaluate", args.overwrite, inputs) as directory:
            results.write_files(evaluation, rows, args.max_loss, directory)
        print(f"Wrote {', '.join(map(str, sorted(out.iterdir())))}")
    return 0
