"""The five commands. Each parses its arguments before it imports torch."""

import sys

from gencore.command import command
from gencore.commands import entry_point
from mdt_latent import flags
from mdt_latent.original.command_line import parse_jobs, run_jobs

sample = entry_point(flags.Sample, "mdt_latent.commands:sample")
evaluate = entry_point(flags.Evaluate, "mdt_latent.evaluate:evaluate")
export = entry_point(flags.Export, "mdt_latent.commands:export")
prepare = entry_point(flags.Prepare, "mdt_latent.commands:prepare")


@command
def train() -> None:
    configs = parse_jobs(sys.argv[1:])
    from mdt_latent.train import train

    run_jobs(configs, train)
