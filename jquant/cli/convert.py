"""Save a checkpoint in another format, without changing any weight."""

import argparse

from jquant.checkpoint import check_destination, load, save
from jquant.formats.registry import FORMATS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("out", metavar="OUT", help="the folder to write")
    add("--format", required=True, type=str.lower, choices=FORMATS, help="the format to write")


def run(args: argparse.Namespace) -> None:
    check_destination(args.out, args.format)
    # The output takes the place of the source, so a cached copy would only fill the disk.
    save(load(args.model, revision=args.revision, cache=False), args.out, format=args.format)
    print(args.out)
