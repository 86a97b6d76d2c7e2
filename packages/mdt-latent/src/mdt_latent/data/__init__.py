"""Images or shards as latents, and the codecs between the two."""
