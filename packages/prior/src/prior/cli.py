"""The five commands. Each parses its arguments before it imports torch."""

from gencore.command import command, print_scores
from gencore.settings import parse_flags, parse_training
from prior import commands
from prior.config import Config


@command
def train() -> None:
    config = parse_training(Config)
    from prior.train import train

    train(config)


@command
def sample() -> None:
    arguments = parse_flags(commands.Sample, "prior-sample")
    from prior.sample import sample

    sample(arguments)


@command
def evaluate() -> None:
    arguments = parse_flags(commands.Evaluate, "prior-eval")
    from prior.evaluate import evaluate

    print_scores(lambda: evaluate(arguments))


@command
def export() -> None:
    arguments = parse_flags(commands.Export, "prior-export")
    from prior.export import export

    export(arguments)


@command
def prepare() -> None:
    arguments = parse_flags(commands.Prepare, "prior-prepare")
    from prior.prepare import prepare

    prepare(arguments)
