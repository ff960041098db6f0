"""Evaluating reward models and classifiers, and predicting with them."""
