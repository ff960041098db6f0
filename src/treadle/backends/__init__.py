"""Ways to hold a model and update it, behind `types.Backend`."""
