"""What makes a model quick to generate from: compact weights, a native CPU decoder, and the check of its KV cache."""
