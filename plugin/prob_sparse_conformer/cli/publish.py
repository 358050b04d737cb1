"""Upload a converted directory to ModelScope, privately unless you say otherwise."""

import argparse
import sys
from contextlib import redirect_stdout
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("directory", metavar="DIR", type=Path, help="a directory that convert wrote")
    add("hub_id", metavar="OWNER/NAME", help="the model's name on ModelScope")
    add("--public", action="store_true", help="let everyone download it")
    add("--dry-run", action="store_true", help="check the model, show its card, and send nothing")
    add("--license", metavar="NAME", help="such as CC-BY-4.0; by default the source model's")
    add("--credit", metavar="TEXT", help="who made the source model and its data, for the card")
    add(
        "--results",
        metavar="CSV",
        type=Path,
        help="measured results for the card; by default DIR/results.csv, if it exists",
    )


def run(args: argparse.Namespace) -> int:
    from prob_sparse_conformer.common.checks import require_package

    if not args.dry_run:
        require_package("modelscope_hub", "funasr", "publishing")
        from prob_sparse_conformer.conversion.upload import find_account, upload_release

        account = find_account()

    from prob_sparse_conformer.conversion.publish import prepare_release

    with redirect_stdout(sys.stderr):  # the toolkits print
        release = prepare_release(
            args.directory, args.hub_id, args.license, args.credit, args.results
        )
    visibility = "public" if args.public else "private"
    if not args.dry_run:
        url = upload_release(release, account, args.public)
        print(f"Published as a {visibility} model: {url}")
        return 0
    print(f"The model runs. This would go to {release.hub_id}, as a {visibility} model:")
    for file in release.files:
        print(f"{file.stat().st_size:>15,}  {file.name}")
    print(f"and this README.md:\n\n{release.card}")
    return 0
