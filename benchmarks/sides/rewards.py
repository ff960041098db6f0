"""The rewards of the benchmarks, which treadle and TRL both call."""

import re

END_OF_TURN = 2  # in SmolLM2


def success(completions, completion_ids, answer, **columns):
    """The reply ends by itself, and its last number is right."""
    lasts = (re.findall(r"\d+", turns[-1]["content"])[-1:] for turns in completions)
    return [
        float(ids[-1] == END_OF_TURN and last == [str(wanted)])
        for last, ids, wanted in zip(lasts, completion_ids, answer, strict=True)
    ]


def checksum(completion_ids, **columns):
    """It differs within every group, so that no sample is spared its training."""
    return [sum(ids) % 1009 / 1009 for ids in completion_ids]
