"""Working out from a model's config which export formats can hold the model faithfully."""

import logging
from typing import Any

from treadle.export import bitnet
from treadle.export.gguf import tensors as gguf_file
from treadle.model.architecture import has_score_head
from treadle.model.loading.ternary_layout import TernaryLayout
from treadle.model.loading.weights import build_empty

log = logging.getLogger(__name__)

ROW_GAIN = "a sixth off the perplexity of Pythia-70M"  # as in docs/benchmarks.md


def unsupported_reasons(
    config: Any, tokenizer: Any, layout: TernaryLayout | None, trust: bool, is_chat: bool = True
) -> dict[str, str | None]:
    """Return, for each export format, the reason why it can't hold the model, or None if it can."""
    if has_score_head(config):
        return {"hf": None, "gguf": "its head gives scores, and treadle writes GGUF only for models that write text"}
    return {
        "hf": bitnet.unsupported_reason(build_empty(config, trust), layout) if layout else None,
        "gguf": gguf_file.unsupported_reason(config, tokenizer, layout, is_chat),
    }


def log_export_formats(config: Any, tokenizer: Any, layout: TernaryLayout, trust_remote_code: bool) -> None:
    """Log which export formats a ternary run's settings allow, and why any others are ruled out."""
    reasons = unsupported_reasons(config, tokenizer, layout, trust_remote_code)
    allowed = [name for name, reason in reasons.items() if not reason]
    log.info("Exports that these settings allow: %s", " and ".join(allowed) or "none; only treadle will run the model")
    for name, reason in reasons.items():
        if reason:
            log.warning("No export to %s: %s.", name, reason)
    if layout.scale == "matrix" and not TernaryLayout.of(config):
        cost = "the export to hf, whose layers have one scale" if "hf" in allowed else "none of these exports"
        log.info("ternary.scale=row would give a better model (%s), and cost %s.", ROW_GAIN, cost)
