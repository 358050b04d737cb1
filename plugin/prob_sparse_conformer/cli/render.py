"""Write subtitles or text from a saved, perhaps corrected, JSONL result."""

import argparse
from collections import Counter
from functools import partial
from itertools import groupby
from pathlib import Path

from prob_sparse_conformer.cli import output
from prob_sparse_conformer.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("files", metavar="FILE.jsonl", type=Path, nargs="+", help="what transcribe wrote as jsonl")
    output.add_arguments(parser)
    add("--output-dir", type=Path, metavar="DIR", help="write DIR/KEY.EXT for each recording")
    add("--overwrite", action="store_true", help="replace the files that DIR already has")


def run(args: argparse.Namespace) -> int:
    from prob_sparse_conformer.pipeline.output_directory import write_output
    from prob_sparse_conformer.pipeline.saved_results import read_results

    writer = output.Writer(args)
    recordings = [
        list(rows)
        for path in args.files
        for _, rows in groupby(read_results(path, output.print_warning), lambda row: row.key)
    ]
    if args.output_dir:
        for key, count in Counter(rows[0].key for rows in recordings).items():
            if count > 1:
                raise InputError(
                    f"{count} recordings have the key {key!r}, and so the same file name"
                )
        writer.write_file = partial(write_output, args.output_dir, overwrite=args.overwrite)
    writer.with_key = len(recordings) > 1
    writer.require_capacity(len(recordings))
    return max(map(writer.write_results, recordings), default=0)
