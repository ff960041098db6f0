"""Measuring a model on held-out data."""

from treadle.public import lazy_names

__getattr__ = lazy_names(__name__)
