"""Save a checkpoint in another format, without changing any weight."""

import argparse
import sys

from jquant.checkpoint import check_output, save
from jquant.checkpoint.reader import Reader, as_stored
from jquant.formats.advice import advice
from jquant.formats.module import Module
from jquant.formats.registry import FORMATS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("out", metavar="OUT", help="the folder to write")
    add("--format", required=True, type=str.lower, choices=FORMATS, help="the format to write")


def run(args: argparse.Namespace) -> None:
    check_output(args.model, args.out, args.format, revision=args.revision, in_place=True)
    # The output takes the place of the source, so a cached copy would only fill the disk.
    checkpoint = Reader(args.model, revision=args.revision).load(cache=False, place=as_stored)
    save(checkpoint, args.out, format=args.format)
    print_advice(args.out)
    print(args.out)


def print_advice(folder: str) -> None:
    """Says so if a popular tool will not load the checkpoint that was just saved."""
    with Reader(folder).open(headers_only=True) as saved:
        modules = [entry for entry in saved.entries.values() if isinstance(entry, Module)]
    if message := advice(saved.format, modules):
        print(message, file=sys.stderr)
