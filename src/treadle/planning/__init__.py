"""From a recipe to a plan, with no weights loaded."""

from treadle.public import lazy_names

__getattr__ = lazy_names(__name__)
