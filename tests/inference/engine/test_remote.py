"""The remote engine's own bookkeeping, with a stand-in for its server. tests/methods/rl/ trains through a real one."""

from types import SimpleNamespace

import treadle
from tests.inference.test_sampler import FP32
from tests.support.servers import wait_until
from treadle.inference.engine.remote import RemoteEngine, Weights
from treadle.inference.engine.requests import Token, TokenRequest


def test_a_reply_frees_its_place_without_being_cancelled(tiny_model):
    echo = SimpleNamespace(complete=lambda request, weights: (Token(request.prompt[0], 0.0),))
    engine = RemoteEngine(echo, Weights("tiny"), treadle.load(tiny_model(), FP32).served)
    engine.batch, deltas = 2, []
    numbers = [engine.submit(TokenRequest([token], stop_ids=[5])) for token in (3, 4, 5, 6)]
    engine.cancel(numbers[1])
    wait_until(lambda: deltas.extend(engine.step()) or len(deltas) == 3)
    found = {delta.request: (delta.tokens[0].id, delta.finish) for delta in deltas}
    assert found == {numbers[0]: (3, "length"), numbers[2]: (5, "stop"), numbers[3]: (6, "length")}
