"""The papers in plain torch: the tokenizer, its discriminator and their losses."""
