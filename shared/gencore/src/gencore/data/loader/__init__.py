"""From a source to batches: order, workers, and the samples that cannot be used."""
