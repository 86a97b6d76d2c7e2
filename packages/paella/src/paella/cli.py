"""The five commands. Each parses its arguments before it imports torch."""

from gencore.command import command, print_scores
from gencore.settings import parse_flags, parse_training
from paella import commands
from paella.config import Config


@command
def train() -> None:
    config = parse_training(Config)
    from paella.train import train

    train(config)


@command
def sample() -> None:
    arguments = parse_flags(commands.Sample, "paella-sample")
    from paella.sample import sample

    sample(arguments)


@command
def evaluate() -> None:
    arguments = parse_flags(commands.Evaluate, "paella-eval")
    from paella.evaluate import evaluate

    print_scores(lambda: evaluate(arguments))


@command
def export() -> None:
    arguments = parse_flags(commands.Export, "paella-export")
    from paella.export import export

    export(arguments)


@command
def prepare() -> None:
    arguments = parse_flags(commands.Prepare, "paella-prepare")
    from paella.prepare import prepare

    prepare(arguments)
