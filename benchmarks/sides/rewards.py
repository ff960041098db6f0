"""treadle and TRL both call these reward functions and tools in the GRPO benchmarks."""

import functools
import re
import runpy
import time

END_OF_TURN = 2  # in SmolLM2


def success(completions, completion_ids, answer, **columns):
    """Give 1 to a reply that ends by itself and whose last number is the right answer, and 0 to any other."""
    lasts = (re.findall(r"\d+", turns[-1]["content"])[-1:] for turns in completions)
    return [
        float(ids[-1] == END_OF_TURN and last == [str(wanted)])
        for last, ids, wanted in zip(lasts, completion_ids, answer, strict=True)
    ]


def checksum(completion_ids, **columns):
    """Reward a reply by a checksum of its tokens, so that a group's rewards differ and none of it is skipped."""
    return [sum(ids) % 1009 / 1009 for ids in completion_ids]


def any_of_eight(completions, **columns):
    """Give each sample of a group another reward, so that none is skipped even if their episodes are the same."""
    return [number % 8 / 8 for number in range(len(completions))]


def tools_of(settings):
    """Return the tools that a race's settings name, each made to take `tool_seconds` longer."""

    def slowed(tool):
        return functools.wraps(tool)(
            lambda **arguments: time.sleep(settings.get("tool_seconds", 0)) or tool(**arguments)
        )

    return list(map(slowed, runpy.run_path(settings["tools"])["TOOLS"])) if "tools" in settings else []
