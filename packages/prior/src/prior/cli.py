"""The commands. Each parses its arguments before it imports torch."""

from gencore.commands import entry_point, training_entry_point
from prior import flags
from prior.config import Config

train = training_entry_point(Config, "prior.train:train")
sample = entry_point(flags.Sample, "prior.commands:sample")
evaluate = entry_point(flags.Evaluate, "prior.evaluate:evaluate")
export = entry_point(flags.Export, "prior.commands:export")
prepare = entry_point(flags.Prepare, "prior.commands:prepare")
