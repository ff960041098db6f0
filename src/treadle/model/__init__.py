"""transformers models, made to take packed batches quickly."""
