"""The UNet, the sequence-aware loss and the samplers, in plain torch."""
