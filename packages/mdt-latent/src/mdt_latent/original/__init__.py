"""The settings and checkpoints of TREAD and MaskDiT."""
