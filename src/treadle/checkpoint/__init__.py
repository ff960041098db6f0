"""What a run stores: checkpoints, a model's metadata, and the folder that holds them."""
