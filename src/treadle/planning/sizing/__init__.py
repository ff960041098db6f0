"""`model.preset=auto`, which sizes a model and its run for the data and a budget of FLOPs."""
