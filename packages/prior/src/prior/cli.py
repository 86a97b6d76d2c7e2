"""The five commands. Each parses its arguments before it imports torch."""

import sys

from gencore.command import command, print_scores
from gencore.settings import parse_flags, parse_training
from prior.commands import arguments
from prior.config import Config


@command
def train() -> None:
    config = parse_training(Config)
    from prior.train import train

    train(config)


@command
def sample() -> None:
    args = parse_flags(arguments.Sample, "prior-sample")
    from prior.commands.sample import sample

    sample(args)


@command
def evaluate() -> None:
    args = parse_flags(arguments.Evaluate, "prior-eval")
    from prior.commands.evaluate import evaluate

    print_scores(lambda: evaluate(args))


@command
def export() -> None:
    args = parse_flags(arguments.Export, "prior-export")
    from prior.commands.export import export

    export(args)


@command
def prepare() -> None:
    args = arguments.parse_prepare(sys.argv[1:])
    from prior.commands.prepare import prepare

    prepare(args)
