"""Images with their masks, and the frozen perceptual networks."""
