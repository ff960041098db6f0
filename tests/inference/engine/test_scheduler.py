"""The scheduler, with a cache of plain lists in which a slot holds its adapter and all the tokens up to its own."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from treadle.inference.engine import scheduler
from treadle.inference.engine.requests import TokenRequest

REQUEST = st.tuples(st.lists(st.integers(0, 1), min_size=1, max_size=14), st.integers(1, 20))


@settings(max_examples=400)
@given(
    st.lists(REQUEST, max_size=14),
    st.integers(1, 6),
    st.integers(1, 90),
    st.integers(2, 12),
    st.booleans(),
    st.integers(0, 10**6),
)
def test_every_pass_finds_its_own_past_in_the_cache(requests, batch, most_slots, step_tokens, is_recurrent, seed):
    """Requests have several adapters, some are cancelled, and some go on from a reply that has ended."""
    draw = random.Random(seed)
    adapters, cancel_rate = draw.choice([[None], [None, "a"]]), draw.choice([0, 0.1, 0.3])

    def sequence(ids, room):
        return scheduler.Sequence(0, TokenRequest(list(ids), adapter=draw.choice(adapters)), len(ids) + room)

    with pytest.MonkeyPatch.context() as patch:
        for name in ("FIRST_ROOM", "MOST_KEPT", "KEPT_STATES"):
            patch.setattr(scheduler, name, 3)
        plan = scheduler.Scheduler(batch, most_slots, step_tokens, is_recurrent, draw.choice([0, 40]))
        waiting, started, slots, states = [sequence(*each) for each in requests], [], {}, {}
        while waiting or not plan.is_idle:
            while waiting and plan.admit(waiting[-1]):
                started.append(waiting.pop())
            while (live := [each for each in started if not each.is_done]) and draw.random() < cancel_rate:
                started.remove(cancelled := draw.choice(live))
                plan.cancel(cancelled)
            for pairs in plan.copies():
                slots |= {b.start + at: slots[a.start + at] for a, b in pairs for at in range(b.past)}
                states |= {b.row: states[a.row] for a, b in pairs}
            spans = plan.next_pass()
            assert bool(live) <= len(spans) <= batch and len({each.request.adapter for each, _ in spans}) <= 1
            for each, (start, row, past, new) in spans:
                held = [(each.request.adapter, each.tokens[: at + 1]) for at in range(past + new)]
                assert [slots[start + at] for at in range(past)] == held[:past]
                assert not is_recurrent or not past or states[row] == held[past - 1]
                assert start + past + new <= plan.slots <= max(most_slots, 33) and row < plan.rows <= 2 * batch + 4
                slots |= {start + at: held[at] for at in range(past, past + new)}
                states[row] = held[-1]
                each.tokens += [past % 2] if past + new == len(each.tokens) else []
                if each.is_done and len(each.tokens) < 28 and draw.random() < 0.4:
                    waiting.append(sequence([*each.tokens, 1], 4))
            plan.advance(spans)
        assert all(len(each.tokens) == each.longest for each in started)
