"""The five commands. Each parses its arguments before it imports torch."""

import re
import sys

from gencore.command import command, print_scores
from gencore.console import say
from gencore.settings import parse_flags
from mdt_latent.commands import arguments as flags
from mdt_latent.original.command_line import parse_jobs


@command
def train() -> None:
    configs = parse_jobs(sys.argv[1:])
    from mdt_latent.train import train

    for number, config in enumerate(configs, start=1):
        if len(configs) > 1:
            say(f"Job {number} of {len(configs)}: {config.run_dir}")
        train(config)


@command
def sample() -> None:
    # No field can be called `class`.
    argv = [re.sub(r"^--class(?==|$)", "--classes", word) for word in sys.argv[1:]]
    arguments = parse_flags(flags.Sample, "mdt-latent-sample", argv)
    from mdt_latent.commands.sample import sample

    sample(arguments)


@command
def evaluate() -> None:
    arguments = parse_flags(flags.Evaluate, "mdt-latent-eval")
    from mdt_latent.commands.evaluate import evaluate

    print_scores(lambda: evaluate(arguments))


@command
def export() -> None:
    arguments = parse_flags(flags.Export, "mdt-latent-export")
    from mdt_latent.commands.export import export

    export(arguments)


@command
def prepare() -> None:
    arguments = parse_flags(flags.Prepare, "mdt-latent-prepare")
    from mdt_latent.commands.prepare import prepare

    prepare(arguments)
