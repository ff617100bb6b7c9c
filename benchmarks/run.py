"""Measure distopt beside EvoTorch, EvoX and plain PyTorch. The peers are optional."""

import argparse
from pathlib import Path

import learning
import record
from speed import curves, scaling, throughput

COMMANDS = {"throughput": throughput, "peers": curves, "learning": learning, "scaling": scaling}


def main(words: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in COMMANDS.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        command.add_argument(
            "--results", type=Path, default=record.RESULTS, help="the folder for the figures"
        )
        module.add_arguments(command)
    args = parser.parse_args(words)
    record.RESULTS = args.results
    COMMANDS[args.command].main(args)


if __name__ == "__main__":
    main()
