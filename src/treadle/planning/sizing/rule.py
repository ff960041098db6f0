"""The rule that sizes a model and its run. It is arithmetic alone, on a budget of FLOPs and the amount of data.

Its constants come from small runs, and for large runs from published laws. docs/sizing.md says which is which.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

DEFAULT_FLOPS = {"cpu": 1.5e13, "mps": 1.5e13, "cuda": 1e16}
MLP_RATIO = 3
MOST_EPOCHS = 6  # More gain little, and then the model begins to memorise.
MOST_PARAMETERS_FOR_A_TOKEN = 8  # of the data. A larger model is no better.
SMALLEST_VOCABULARY = 384
FEWEST_ROWS_OF_DATA = 16
FEWEST_BATCH_TOKENS, FEWEST_BATCH_ROWS = 512, 2
STEPS_OF_A_SMALL_RUN = 1000
SMALL_BATCH_TOKENS = 16_384
STRONGEST_DECAY = 3.0
WIDEST_WITH_INDUCTION_HEAD = 256  # A wider model trains for long enough to grow its own.


class Shape(NamedTuple):
    width: int
    depth: int
    head_size: int
    vocabulary: int
    row: int  # in tokens

    @property
    def parameters(self) -> int:
        """The number of parameters that multiply each token, which are the blocks' and the head's."""
        return self.depth * (4 + 3 * MLP_RATIO) * self.width**2 + self.vocabulary * self.width

    @property
    def flops_per_token(self) -> int:
        return 6 * self.parameters + 12 * self.depth * self.width * self.row


LADDER = [
    Shape(32, 2, 32, 1024, 128),
    Shape(48, 2, 24, 2048, 256),
    Shape(64, 2, 32, 2048, 256),
    Shape(64, 3, 32, 4096, 512),
    Shape(96, 3, 32, 4096, 512),
    Shape(96, 5, 32, 4096, 512),
    Shape(128, 5, 32, 4096, 512),
    Shape(192, 5, 64, 8192, 512),
    Shape(256, 5, 64, 8192, 512),
    Shape(320, 6, 64, 8192, 512),
    Shape(384, 6, 64, 16_384, 512),
    Shape(448, 7, 64, 16_384, 1024),
    Shape(512, 8, 64, 16_384, 1024),
    Shape(640, 10, 64, 32_768, 1024),
    *(Shape(64 * depth, depth, 128, 32_768, 2048) for depth in range(12, 20, 2)),
    *(Shape(64 * depth, depth, 128, 65_536, 2048) for depth in range(20, 34, 2)),
    *(Shape(width, 16 + width // 128, 128, 65_536, 4096) for width in range(2304, 16_385, 256)),
]


def tokens_for_a_parameter(flops: float) -> float:
    """Return the ratio at which a budget is best spent. It rises from that of small runs to Chinchilla's."""
    return min(20, 6 * (flops / 1e12) ** 0.12)


def largest_vocabulary(characters: float) -> int:
    """Return the largest vocabulary whose tokens a text of this length shows often enough."""
    return max(SMALLEST_VOCABULARY, nearest_power_of_two(math.sqrt(characters)))


def best_shape(flops: float, tokens: float, fixed: Mapping[str, int]) -> Shape:
    """Return the best shape for a budget and so many tokens of data, among those with the `fixed` fields.

    With enough data, it is the shape that the budget trains at the best ratio. With less, it is the larger one that
    spends the budget in about `MOST_EPOCHS`, unless that is too large for the data.
    """
    ladder = LADDER
    if width := fixed.get("width"):
        nearest = min(LADDER, key=lambda shape: _distance(shape.width, width))
        ladder = [shape for shape in LADDER if shape.width == nearest.width]
    longest = max(2, nearest_power_of_two(min(tokens / FEWEST_ROWS_OF_DATA, 1.5 * math.sqrt(tokens), LADDER[-1].row)))
    shapes = [shape._replace(row=min(shape.row, longest))._replace(**fixed) for shape in ladder]
    ratio = tokens_for_a_parameter(flops)
    best = min(shapes, key=lambda shape: _distance(flops / shape.flops_per_token, ratio * shape.parameters))
    if flops / best.flops_per_token <= MOST_EPOCHS * tokens:
        return best
    allowed = [shape for shape in shapes if shape.parameters <= MOST_PARAMETERS_FOR_A_TOKEN * tokens] or shapes[:1]
    return min(allowed, key=lambda shape: _distance(flops / shape.flops_per_token, MOST_EPOCHS * tokens))


def flops_to_read(tokens: float, fixed: Mapping[str, int]) -> float:
    """Return a round budget whose run reads so many tokens at least once."""
    budgets = (float(f"{digits}e{power}") for power in range(9, 40) for digits in (1, 1.2, 1.5, 2, 2.5, 3, 4, 5, 6, 8))
    return next(each for each in budgets if each / best_shape(each, tokens, fixed).flops_per_token >= tokens)


def batch_rows(trained_tokens: float, row: int) -> int:
    """Return the rows in a step. They hold 2,048 tokens in a run of two million, and half a million in 1e10."""
    wanted = min(trained_tokens / STEPS_OF_A_SMALL_RUN, 2048 * (trained_tokens / 2e6) ** 0.66)
    batch_tokens = 1 << int(math.log2(max(FEWEST_BATCH_TOKENS, wanted)))
    return max(FEWEST_BATCH_ROWS, batch_tokens // row)


def adam_betas(batch_tokens: float) -> tuple[float, float]:
    """Return AdamW's betas. A small batch's noisy gradients need their squares averaged over more steps."""
    return 0.9, 0.99 if batch_tokens <= SMALL_BATCH_TOKENS else 0.95


def learning_rate(width: int, optimizer: str) -> float:
    return _rounded((0.08 if optimizer == "muon" else 0.04) / math.sqrt(width))


def weight_decay(rate: float, steps: int, tokens_per_parameter: float, epochs: float) -> float:
    """Return the weight decay under which a run forgets an update the right number of times over its length.

    That number rises with the tokens for each parameter (Bergsma et al., 2025), and here with the epochs too.
    """
    lifetimes = max(tokens_per_parameter**0.527 / 1.084, epochs)
    return _rounded(min(STRONGEST_DECAY, lifetimes / (rate * steps))) if rate else 0


def nearest_power_of_two(value: float) -> int:
    return 1 << max(0, round(math.log2(max(value, 1))))


def _distance(one: float, other: float) -> float:
    return abs(math.log(one / other))


def _rounded(value: float) -> float:
    return float(f"{value:.2g}")
