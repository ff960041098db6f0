"""Evaluating reward models and classifiers."""
