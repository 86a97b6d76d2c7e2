"""Every command but training."""
