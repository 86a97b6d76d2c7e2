"""The originals' flags and checkpoints, and diffusers' `VQModel`."""
