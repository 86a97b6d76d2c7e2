"""The method in plain torch: the network, its objective and its sampler."""
