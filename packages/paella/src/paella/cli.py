"""The commands. Each parses its arguments before it imports torch."""

from gencore.commands import entry_point, training_entry_point
from paella import flags
from paella.config import Config

train = training_entry_point(Config, "paella.train:train")
sample = entry_point(flags.Sample, "paella.commands:sample")
evaluate = entry_point(flags.Evaluate, "paella.evaluate:evaluate")
export = entry_point(flags.Export, "paella.commands:export")
prepare = entry_point(flags.Prepare, "paella.commands:prepare")
