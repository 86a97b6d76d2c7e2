"""The five commands. Each parses its arguments before it imports torch."""

from gencore.command import command, print_scores
from gencore.settings import parse_flags, parse_training
from paella.commands import arguments
from paella.config import Config


@command
def train() -> None:
    config = parse_training(Config)
    from paella.train import train

    train(config)


@command
def sample() -> None:
    args = parse_flags(arguments.Sample, "paella-sample")
    from paella.commands.sample import sample

    sample(args)


@command
def evaluate() -> None:
    args = parse_flags(arguments.Evaluate, "paella-eval")
    from paella.commands.evaluate import evaluate

    print_scores(lambda: evaluate(args))


@command
def export() -> None:
    args = parse_flags(arguments.Export, "paella-export")
    from paella.commands.export import export

    export(args)


@command
def prepare() -> None:
    args = parse_flags(arguments.Prepare, "paella-prepare")
    from paella.commands.prepare import prepare

    prepare(args)
