"""Opening a saved model, and generating text with it."""

from treadle.public import lazy_names

__getattr__ = lazy_names(__name__)
