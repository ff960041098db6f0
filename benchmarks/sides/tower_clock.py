"""This module times SmolVLM's vision tower and projector, in the same way for every side of the race on pictures."""

import time
from functools import wraps

from transformers import Idefics3Model

_encode = Idefics3Model.get_image_features
_seconds = 0.0


@wraps(_encode)
def _timed(*arguments, **options):
    global _seconds
    started = time.perf_counter()
    features = _encode(*arguments, **options)
    _seconds += time.perf_counter() - started
    return features


def tower_seconds():
    """Return the seconds that the tower has taken since the last call."""
    global _seconds
    seconds, _seconds = _seconds, 0.0
    return seconds


Idefics3Model.get_image_features = _timed
