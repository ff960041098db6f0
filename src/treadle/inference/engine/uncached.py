"""Generation through transformers' `generate`, for what treadle's KV cache can't run. treadle still draws each token.

`generate` is a loop that does not return until its reply is complete. So it runs on a thread of its own, which takes
turns with the engine's: one token at a time, and never both at once.
"""

import math
from collections.abc import Callable
from queue import SimpleQueue
from threading import Thread

import torch
from torch import Tensor
from transformers import GenerationConfig

from treadle.inference.engine.passes import score_prompt
from treadle.inference.engine.scheduler import Sequence
from treadle.inference.served import Served
from treadle.model.heads.predictions import Predictions
from treadle.types import Batch


def generate(served: Served, sequence: Sequence, extend: Callable[[Tensor], None]) -> None:
    """Complete a sequence. `extend` is given each token's logits, and must add that token to the sequence."""
    _score_prompt(served, sequence)
    with served.transformers_model():
        _generate(served, sequence, extend)


class Stepwise:
    """A call of `generate` that stops at every token, and hands over its logits."""

    def __init__(self, served: Served, sequence: Sequence) -> None:
        self._served, self.sequence = served, sequence
        self._turns: SimpleQueue[None] = SimpleQueue()
        self._results: SimpleQueue[Tensor | BaseException | None] = SimpleQueue()
        self._thread = Thread(target=self._work, daemon=True)
        _score_prompt(served, sequence)
        self._thread.start()

    def logits(self) -> Tensor:
        """Return the logits of the token after the sequence's last."""
        with self._served.transformers_model():
            self._turns.put(None)
            try:
                result = self._results.get()
            except BaseException:  # The forward pass must end while the model is still set up for it.
                self._results.get()
                raise
        if not isinstance(result, Tensor):
            raise result or RuntimeError("transformers' generate ended before the reply did.")
        return result

    def close(self) -> None:
        self.sequence.ended = True
        self._turns.put(None)
        self._thread.join()

    def _work(self) -> None:
        def hand_over(logits: Tensor) -> None:
            self._results.put(logits)
            self._turns.get()

        device = self._served.device
        try:
            self._turns.get()
            if device.type == "cuda":
                torch.cuda.set_device(device)
            if not self.sequence.ended:
                _generate(self._served, self.sequence, hand_over)
            self._results.put(None)
        except BaseException as error:
            self._results.put(error)


def _generate(served: Served, sequence: Sequence, extend: Callable[[Tensor], None]) -> None:
    def pick(ids: Tensor, logits: Tensor) -> Tensor:
        if not sequence.is_done:
            extend(logits)
        return torch.full_like(logits, -math.inf).index_fill_(1, ids.new_tensor(sequence.tokens[-1:]), 0)

    model, vision, device = served.wrapped.model, served.wrapped.vision, served.device
    ids = torch.tensor([sequence.tokens], device=device)
    pictures = vision.own_inputs(ids, sequence.request.pictures) if vision else {}
    # The model's generation config would fill in settings that ours leave out, such as a repetition penalty.
    own_settings, model.generation_config = model.generation_config, GenerationConfig()
    try:
        model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=sequence.longest - len(sequence.tokens),
            use_cache=True,
            logits_processor=[pick],
            stopping_criteria=[lambda *_, **__: torch.tensor([sequence.is_done], device=device)],
            **pictures,
        )
    finally:
        model.generation_config = own_settings


def _score_prompt(served: Served, sequence: Sequence) -> None:
    """Score a sequence's prompt, if its request asks for that, in a forward pass of its own."""

    def ask(predictions: Predictions) -> dict[str, Tensor]:
        predictions.with_logits(lambda logits: score_prompt(sequence, logits, 0, count))
        return {}

    if count := len(sequence.unscored):
        ids, positions = torch.tensor(sequence.tokens), torch.arange(count)
        pictures = (sequence.request.pictures,) if sequence.pictures else ()
        batch = Batch(ids[:-1], positions, positions, ids[1:], (count,), (count,), pictures=pictures)
        served.wrapped(batch.to(served.device), ask)
