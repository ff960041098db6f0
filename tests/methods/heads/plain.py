"""Scoring rows with plain transformers, as a user of an export would."""

import json

import torch


def texts_of(rows, tokenizer):
    """Return each row's text, or for pairs the chosen and the rejected chat in turn."""
    if "text" in rows[0]:
        return [row["text"] for row in rows]
    chats = (
        [{"role": "user", "content": row["prompt"]}, {"role": "assistant", "content": row[side]}]
        for row in rows
        for side in ("chosen", "rejected")
    )
    return [tokenizer.apply_chat_template(chat, tokenize=False) for chat in chats]


def scores(model, tokenizer, rows, padded=True):
    texts = texts_of(rows, tokenizer)
    batches = [texts] if padded else [[text] for text in texts]
    return torch.cat([model(**tokenizer(batch, padding=True, return_tensors="pt")).logits for batch in batches])


def as_predicted(kind, logits):
    """Return the numbers that `predicted` should find."""
    if kind == "reward":
        return logits.view(-1, 2)
    return {"single": logits.softmax(1), "multi": logits.sigmoid(), "number": logits}[kind]


def predicted(kind, file):
    rows = [json.loads(line) for line in file.read_text().splitlines()]
    if kind == "reward":
        return torch.tensor([[row["prediction_chosen"], row["prediction_rejected"]] for row in rows])
    if kind == "number":
        return torch.tensor([[row["prediction"]] for row in rows])
    return torch.tensor([list(row["prediction_probabilities"].values()) for row in rows])
