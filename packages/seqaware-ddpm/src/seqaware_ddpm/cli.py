"""The four commands. Each parses its arguments before it imports torch."""

import sys

from gencore.command import command, print_scores
from gencore.settings import parse_flags, parse_training
from seqaware_ddpm.commands import arguments as flags
from seqaware_ddpm.config import Config


@command
def train() -> None:
    config = parse_training(Config)
    from seqaware_ddpm.train import train

    train(config)


@command
def sample() -> None:
    argv = flags.in_our_words(sys.argv[1:])
    arguments = parse_flags(flags.Sample, "seqaware-ddpm-sample", argv)
    from seqaware_ddpm.commands.sample import sample

    sample(arguments)


@command
def evaluate() -> None:
    arguments = parse_flags(flags.Evaluate, "seqaware-ddpm-eval")
    from seqaware_ddpm.commands.evaluate import evaluate

    print_scores(lambda: evaluate(arguments))


@command
def export() -> None:
    arguments = parse_flags(flags.Export, "seqaware-ddpm-export")
    from seqaware_ddpm.commands.export import export

    export(arguments)
