"""`treadle export`, which writes any model that treadle can open as a Hugging Face folder or a GGUF file."""

import logging
import os
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from treadle.checkpoint import trained_prompts
from treadle.checkpoint.metadata import ModelMetadata
from treadle.data.store.encoding import cache_of
from treadle.distributed.ranks import Ranks
from treadle.errors import InputError, import_extra
from treadle.export.card import CARD, merged_card
from treadle.export.folder import ModelWriter, added_or_edited, companion_files
from treadle.export.formats import unsupported_reasons
from treadle.export.gguf import tensors as gguf_file
from treadle.export.gguf.vocabulary import Vocabulary
from treadle.export.hub import Destination
from treadle.export.merging import Merge, checked_weights
from treadle.export.publishable import publishable
from treadle.export.surviving_update import AdapterUpdate
from treadle.export.weight_files import FILE_BYTES
from treadle.files import recover_folder, replacing, writing
from treadle.inference.saved import Location, Saved, command_settings
from treadle.metrics import logs
from treadle.model.loading.adapter_files import permission_files
from treadle.model.loading.by_block import keep_on_disk
from treadle.model.loading.ternary_layout import TernaryLayout
from treadle.privacy import Readers
from treadle.recipe.parsing import Overrides

log = logging.getLogger(__name__)

FOLDER_DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16, "f16": torch.float16}
DTYPES = {"hf": tuple(FOLDER_DTYPES), "gguf": gguf_file.DTYPES}  # the first of each is the default


def export_model(
    model: Location | Sequence[Location],
    format: str,
    out: Location,
    *,
    dtype: str | None = None,
    overwrite: bool = False,
    overrides: Overrides | None = None,
    push: str | None = None,
    public: bool = False,
    weights: Sequence[float] | None = None,
) -> Path:
    """Write `model` to `out` in the format `hf` or `gguf`, with any adapter merged, and return the path.

    `dtype` is the type in which the float weights are stored. `push` names a repository on the Hugging Face Hub to
    upload the export to. Without `public`, that repository must be private or new.

    `model` may be a list of adapters of one base. The export is then the base plus each adapter's update times its
    entry in `weights`, which by default are equal and add up to 1.
    """
    models = [model] if isinstance(model, str | os.PathLike) else list(model)
    weights = checked_weights(weights, len(models))
    format, out = format.lower(), Path(out).expanduser().resolve()
    dtype = _checked_dtype(format, dtype)
    if public and push is None:
        raise InputError("--public is for an upload. Add --push REPO, or leave it out.")
    if format == "gguf":
        import_extra("gguf")
        gguf_file.require_quantiser(dtype)
    with logs.console(info_on_stdout=True):
        destination = None if push is None else Destination.find(push, public, format)
        settings = command_settings(overrides, "export")
        saved, *_ = inputs = [Saved.find(each, settings, may_score=True) for each in models]
        merge = Merge(inputs, weights, cache_of(settings.data)) if weights else None
        if merge:
            merge.check()
        if destination and saved.chat_format.settings.system:
            log.warning(
                "The system prompt goes to the Hub too, as the chat template's default. To leave it out, add "
                "data.system=null."
            )
        with writing(out):
            recover_folder(out)
        _check_destination(out, format, inputs, overwrite)
        _check_model(saved, format, dtype)
        update = AdapterUpdate() if dtype != "f32" else None
        with writing(out):
            out.parent.mkdir(parents=True, exist_ok=True)
            load = merge.model if merge else saved.weights
            network = load(partial(keep_on_disk, out.parent), update.note_base if update else lambda model: None)
        if merge:
            saved = replace(saved, metadata=merge.metadata()) if format == "hf" else saved
            terms = (f"{weight:g} times {each.path}" for each, weight in zip(inputs, merge.weights, strict=True))
            log.info("Added to the base: %s.", ", ".join(terms))
        if format == "gguf":
            _write_gguf(saved, network, out, dtype)
        else:
            _write_folder(saved, network, out, FOLDER_DTYPES[dtype])
        _restrict_as_inputs(out, inputs)
        if update:
            rounded = ((each, partial(each.to, FOLDER_DTYPES[dtype])) for each in network.parameters())
            update.report(gguf_file.as_stored(network, out) if format == "gguf" else rounded, dtype)
        if any(each.in_4bit for each in inputs):
            log.info("The adapter is merged into the float base, and not the 4-bit one that it trained on.")
        size = sum(path.stat().st_size for path in (out.rglob("*") if out.is_dir() else [out]))
        log.info("Wrote %s (%.1f MB)", out, size / 1e6)
        if destination:
            destination.upload(out)
    return out


def _checked_dtype(format: str, dtype: str | None) -> str:
    """Return the dtype in its usual spelling, or the format's default. Raise InputError if either is unknown."""
    if format not in DTYPES:
        raise InputError(f"--format must be hf or gguf, not {format}.")
    dtype = (dtype or DTYPES[format][0]).lower().replace("fp", "f")
    if dtype not in DTYPES[format]:
        raise InputError(f"--dtype for {format} must be one of {', '.join(DTYPES[format])}, not {dtype}.")
    return dtype


def _check_model(saved: Saved, format: str, dtype: str) -> None:
    """Raise InputError unless this format and dtype can hold the model and its tokenizer faithfully."""
    layout = TernaryLayout.of(saved.config)
    reasons = unsupported_reasons(saved.config, saved.tokenizer, layout, saved.trust_remote_code, saved.is_chat)
    if reasons[format]:
        others = [f"--format {name} works." for name, reason in reasons.items() if not reason]
        advice = others[0] if others else "`treadle generate` and `treadle eval` run it as it is."
        raise InputError(f"{saved.path} can't be exported to {format}: {reasons[format]}. {advice}")
    if layout and (format, dtype) == ("hf", "f16"):
        raise InputError("transformers' BitNet layer overflows in f16, and gives zeros. Use --dtype bf16 or f32.")
    if layout and dtype in gguf_file.K_QUANTS:
        raise InputError(f"{dtype} would round the ternary weights, and make them larger. Use --dtype q8_0.")
    if saved.tokenizer.vocab_size > saved.vocab_size:
        sizes = f"{saved.tokenizer.vocab_size:,} tokens, and the model {saved.vocab_size:,} embeddings"
        raise InputError(f"The tokenizer has {sizes}. Check tokenizer.path.")


def _restrict_as_inputs(out: Path, inputs: Sequence[Saved]) -> None:
    """Keep the export from anyone who can't read all the models that it was made from."""
    if Readers.of(file for each in inputs for file in permission_files(each.path)).restrict(out):
        paths = " and ".join(each.path for each in inputs)
        log.info("Not everyone can read %s, so the export's permissions are restricted in the same way.", paths)


def _write_gguf(saved: Saved, network: Any, out: Path, dtype: str) -> None:
    stops = saved.chat_format.stop_ids(network, saved.is_chat)
    with writing(out), replacing(out) as draft, saved.chat_format.portable_tokenizer() as tokenizer:
        gguf_file.write(network, Vocabulary(tokenizer, stops, saved.is_chat), draft, out.stem, dtype)


def _write_folder(saved: Saved, network: Any, out: Path, dtype: torch.dtype) -> None:
    metadata = replace(
        saved.metadata,
        config={},
        vocab_size=None,
        base_fingerprint=None,
        exported=True,
        recipe=saved.metadata.recipe and publishable(saved.metadata.recipe),
        training_set=trained_prompts.alias_of(saved.metadata.training_set),
        chat_format=saved.chat_format.settings.to_dict(),
    )
    files = companion_files(saved.base, saved.tokenizer) | companion_files(saved.path, saved.tokenizer)
    files |= processor.files() if (processor := saved.chat_format.processor) else {}
    files |= {CARD: merged_card(metadata).encode()} if metadata.merged else {}
    writer = ModelWriter(
        network, saved.chat_format, None, metadata, FILE_BYTES[1], dtype, with_latent=False, files=files
    )
    writer.save(out, metadata.step, network.get_parameter, Ranks())


def _check_destination(out: Path, format: str, inputs: Sequence[Saved], overwrite: bool) -> None:
    """Raise InputError unless `out` is new, an empty folder, or an unedited export that may be overwritten."""
    if out.exists() and out.is_dir() != (format == "hf"):
        kind, example = ("folder", out.with_suffix("")) if format == "hf" else ("file", out / "model.gguf")
        raise InputError(f"--out must name a {kind} for {format}, such as {example}.")
    if not out.exists() or (out.is_dir() and not any(out.iterdir())):
        return
    sources = (source for saved in inputs for source in (saved.path, saved.base) if source)
    if any(Path(source).resolve().is_relative_to(out) for source in sources):
        raise InputError(f"{out} holds the model that is being exported. Set another --out.")
    if not (ModelMetadata.read(out).exported if out.is_dir() else gguf_file.is_export(out)):
        raise InputError(f"{out} exists and is not an earlier export. Set another --out.")
    if out.is_dir() and (added := added_or_edited(out, out)):
        raise InputError(
            f"{out} holds {added[0].relative_to(out)}, which was added or edited after the export. "
            "Move it away, or set another --out."
        )
    if not overwrite:
        raise InputError(f"{out} exists. Add --overwrite to replace it, or set another --out.")
