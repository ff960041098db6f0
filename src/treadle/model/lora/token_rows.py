"""Training a few tokens' rows of the embeddings and the output head alongside LoRA, as PEFT's trainable tokens."""

import logging
from typing import Any

import torch
from torch import Tensor, nn

from treadle.model.heads.chunked_loss import Head

log = logging.getLogger(__name__)


class TokenRows(nn.Module):
    """Trainable rows that replace some rows of a frozen embedding matrix or output head."""

    def __init__(self, ids: list[int], weight: Tensor) -> None:
        super().__init__()
        self.ids: Tensor
        self.register_buffer("ids", torch.tensor(ids, device=weight.device), persistent=False)
        # The name is PEFT's. Despite it, the parameter holds the rows themselves and not a difference.
        self.trainable_tokens_delta = nn.Parameter(weight.detach()[self.ids].float())

    def forward(self, matrix: Tensor, ids: Tensor | None = None, scale: Any = 1) -> Tensor:
        """Return `matrix` with the trained rows put in. It is the head's weight or, given `ids`, the embeddings of
        those ids."""
        rows = self.trainable_tokens_delta.to(matrix.dtype)
        if ids is None:
            return matrix.index_copy(0, self.ids, rows)
        is_own, which = (ids[..., None] == self.ids).max(-1)
        return torch.where(is_own[..., None], (nn.functional.embedding(which, rows) * scale).to(matrix.dtype), matrix)


def train_rows(model: Any, ids: list[int]) -> dict[str, list[int]]:
    """Make the rows of these token ids trainable, and return the value for PEFT's `trainable_token_indices`."""
    embeddings, head = model.get_input_embeddings(), model.get_output_embeddings()
    if not isinstance(embeddings, nn.Embedding) or (head is not None and type(head) not in (nn.Linear, Head)):
        log.warning("lora.train_tokens has no effect, as the embeddings or the head are adapted or of an unusual kind.")
        return {}
    ends = [end for end in (embeddings, head) if end is not None and not end.weight.requires_grad]
    is_tied = head is not None and head.weight is embeddings.weight
    for end in ends:
        end.token_adapter = embeddings.token_adapter if is_tied and end is head else TokenRows(ids, end.weight)
        if end is head:
            head.__class__ = Head
        else:
            end.register_forward_hook(_with_rows)
    return {name: ids for name, module in model.named_modules() if module in (ends[:1] if is_tied else ends)}


def read_rows(modules: list[nn.Module]) -> None:
    """Initialise the trainable rows among `modules` from base weights that have just been loaded block by block."""
    for module in modules:
        if isinstance(rows := getattr(module, "token_adapter", None), TokenRows):
            rows.trainable_tokens_delta.data = module.get_parameter("weight").detach()[rows.ids].float()


def _with_rows(embeddings: Any, arguments: tuple, output: Tensor) -> Tensor:
    return embeddings.token_adapter(output, arguments[0], getattr(embeddings, "embed_scale", 1))
