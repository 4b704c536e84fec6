"""What `ortkv.hf` puts in place of a transformers model's forward pass and cache."""
