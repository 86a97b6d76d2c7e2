"""DiT, EDM's objective and its sampler, in plain torch."""
