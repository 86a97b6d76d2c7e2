"""The four commands. Each parses its arguments before it imports torch."""

import sys

from gencore.command import command, print_scores
from gencore.settings import parse_flags, parse_training
from seqaware_ddpm import commands
from seqaware_ddpm.config import Config


@command
def train() -> None:
    config = parse_training(Config)
    from seqaware_ddpm.train import train

    train(config)


@command
def sample() -> None:
    argv = commands.in_our_words(sys.argv[1:])
    arguments = parse_flags(commands.Sample, "seqaware-ddpm-sample", argv)
    from seqaware_ddpm.sample import sample

    sample(arguments)


@command
def evaluate() -> None:
    arguments = parse_flags(commands.Evaluate, "seqaware-ddpm-eval")
    from seqaware_ddpm.evaluate import evaluate

    print_scores(lambda: evaluate(arguments))


@command
def export() -> None:
    arguments = parse_flags(commands.Export, "seqaware-ddpm-export")
    from seqaware_ddpm.export import export

    export(arguments)
