"""Check this installation, and print a fix for each problem."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """This command takes no arguments."""


def run(args: argparse.Namespace) -> int:
    from prob_sparse_conformer.hosts.doctor import Status, run_checks

    is_healthy = True
    for finding in run_checks():
        print(f"{finding.status.value:<8}{finding.text}", flush=True)
        if finding.fix:
            print(f"{'':<8}fix: {finding.fix}")
        is_healthy &= finding.status is not Status.PROBLEM
    return 0 if is_healthy else 1
