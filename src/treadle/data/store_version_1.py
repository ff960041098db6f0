"""Rows as token stores of version 1 read them. A run that began on one must get the same ids if it is built again."""

from typing import Any

from treadle.data.fields import field_name, unpacked

_UNREAD = {
    "row": {"system_prompt", "systeminstruction", "system_instruction", "functions", "toolconfig", "loss_mask"},
    "turn": {"trainable", "loss_mask"},
    "part": {"weight", "train", "training", "trainable", "loss", "loss_mask", "masked"},
}


def as_read_then(row: dict[str, Any], mapped: Any) -> dict[str, Any]:
    """Without the fields that were passed over. `mapped` are the columns that the recipe names."""
    kept = {name: value for name, value in row.items() if name in mapped or name not in _UNREAD["row"]}
    return {name: _items_without("turn", value) for name, value in kept.items()}


def _items_without(level: str, value: Any) -> Any:
    items = unpacked(value) if level == "turn" else value
    if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
        return value
    kept = [
        {
            name: _items_without("part", each) if level == "turn" and field_name(name) in ("content", "value") else each
            for name, each in item.items()
            if field_name(name) not in _UNREAD[level]
        }
        for item in items
    ]
    return value if kept == items else kept
