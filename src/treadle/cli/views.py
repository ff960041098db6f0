"""Printing the results of `inspect`, `plan`, `sweep` and `doctor` at a terminal."""

import json
from datetime import timedelta
from itertools import accumulate, groupby
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from treadle.checkpoint.run_folder import RunFolder
from treadle.errors import printable
from treadle.metrics.records import format_with_stderr, task_metrics
from treadle.pictures.decoding import Picture, thumbnail
from treadle.wording import counted

SHOWN_TOKENS = 2048
PREVIEW_PIXELS = 48, 24


def show_inspection(found: dict[str, Any], chat_format: Any) -> None:
    """Print the result of `treadle inspect`: a table of the sources, then examples with their target tokens marked."""
    console = Console(highlight=False, markup=False, emoji=False)
    table = Table(*(name.replace("_", " ") for name in found["sources"][0]), box=None, pad_edge=False)
    for source in found["sources"]:
        table.add_row(
            *(Text(f"{value:,}" if isinstance(value, int) else printable(value)) for value in source.values())
        )
    console.print(table)
    # Without colour, as in a pipe, brackets carry the same information.
    has_colour = console.color_system is not None and not console.no_color
    console.print("\nTargets are", Text("green", "green") if has_colour else "between ⟦ and ⟧")
    for title, ids, is_target, pictures in _passages(found):
        text, most = Text(), SHOWN_TOKENS + 2 * sum(each["tokens"] for each in pictures)
        for predicted, run in groupby(zip(ids[:most], is_target, strict=False), lambda pair: pair[1]):
            piece = printable(chat_format.shown([token for token, _ in run], [Picture(**each) for each in pictures]))
            text.append(f"⟦{piece}⟧" if predicted and not has_colour else piece, "green" if predicted else "dim")
        shown = f", the first {most:,} shown" * (len(ids) > most)
        console.print(Text(f"\n── {printable(title)}{shown}", "bold"), text, sep="\n", soft_wrap=True)
        for picture in (Picture(**each) for each in pictures):
            sizes = f"{picture.width:,} by {picture.height:,} pixels, in {picture.tokens:,} tokens"
            console.print(printable(f"<image> is {picture.source}: {sizes}"), soft_wrap=True)
            if has_colour:
                console.print(_drawn(picture), soft_wrap=True)


def _drawn(picture: Picture) -> Text:
    """Return a small picture as coloured half blocks, each of which shows two pixels."""
    text, image = Text(), thumbnail(picture, *PREVIEW_PIXELS)
    for y in range(0, image.height if image else 0, 2):
        assert image
        for x in range(image.width):
            top, bottom = (image.getpixel((x, min(row, image.height - 1))) for row in (y, y + 1))
            text.append("▀", f"rgb{top} on rgb{bottom}".replace(", ", ","))
        text.append("\n")
    return text


def show_plan(plan: dict[str, Any]) -> None:
    """Print the result of `treadle plan`: the run's size, time and memory, and whether it fits."""

    def count(key: str) -> str:
        return "unknown without the data" if plan[key] is None else f"{plan[key]:,}"

    batch = f" of {counted(plan['global_batch'], 'row')}, each {plan['row']}" if plan["global_batch"] else ""
    epochs = [f"{share:.3g} of {printable(name)}" for name, share in (plan["epochs_by_source"] or {}).items()]
    facts = {
        "Parameters": f"{count('parameters')}, of which {count('trainable_parameters')} train",
        "Steps": count("steps") + batch * bool(plan["steps"]),
        "Tokens": count("tokens"),
        "Epochs": ", ".join(epochs) or count("epochs"),
        "Runs on": plan["setup"],
        "Time": _time(plan["seconds"], **plan["speeds"]),
        "Checkpoint": f"{plan['checkpoint_bytes'] / 2**30:,.2f} GiB",
    }
    if sizing := plan["sizing"]:
        facts["Sized"] = (
            f"for {sizing['flops']:.3g} FLOPs: {sizing['depth']} blocks of width {sizing['width']:,}, a vocabulary of "
            f"{sizing['vocabulary']:,}, a rate of {sizing['lr']:g} and a weight decay of {sizing['weight_decay']:g}"
        )
    if plan["own_text_tokens"]:
        facts["Own text"] = f"the float model first writes {count('own_text_tokens')} tokens, which the time leaves out"
    if first := plan["calibration"]:
        facts["Calibration"] = (
            f"first, on {first['tokens']:,} tokens: {first['flops'] / 1e12:,.3g} TFLOP in fp32 on one device, in "
            f"{first['peak_memory_bytes'] / 2**30:,.2f} GiB there "
            f"and {first['host_memory_bytes'] / 2**30:,.2f} GiB of host memory"
        )
    if sampling := plan["sampling"]:
        facts["Sampling"] = (
            f"{sampling['replies_at_once']:,} at once, of up to {sampling['longest_sequence']:,} tokens, "
            f"in {sampling['total_bytes'] / 2**30:,.2f} GiB, of which the KV cache takes "
            f"{sampling['cache_bytes'] / 2**30:,.2f}; {'kept' if sampling['is_resident'] else 'freed'} during steps"
        )
    sizes = plan["memory_bytes_by_part"] | {
        "peak": plan["peak_memory_bytes"],
        "available": plan["available_memory_bytes"],
    }
    print(*(f"{name:<12}{text}" for name, text in facts.items()), "\nMemory of one rank, in GiB", sep="\n")
    print(*(f"  {name:<16}{size / 2**30:>9,.2f}" for name, size in sizes.items()), sep="\n")
    if "graphs" in sizes:
        print("CUDA graphs only save time. On a device with no room for them, train.cuda_graphs=auto leaves them out.")
    needed, available = plan["host_memory_bytes"] / 2**30, plan["available_host_memory_bytes"] / 2**30
    assumed = ", an assumption that --host-memory replaces" if plan["host_memory_is_assumed"] else ""
    nodes = counted(plan["nodes"], "node")
    print(f"\nHost memory per node ({nodes}): {needed:,.2f} GiB of {available:,.2f}{assumed}")
    print("\nIt fits." if plan["fits"] else "\nIt does not fit. To need less:", *plan["advice"], sep="\n  ")


def _time(seconds: float | None, peak_flops: float, share_of_peak: float, link_bytes_per_s: float) -> str:
    if seconds is None:
        return "unknown without the data"
    speeds = (
        f"{share_of_peak:.0%} of {peak_flops / 1e12:.3g} TFLOP/s a rank, and links of {link_bytes_per_s / 1e9:g} GB/s"
    )
    return f"about {timedelta(seconds=round(min(seconds, 1e12)))}, at {speeds}"


def show_ranking(ranking: Any) -> None:
    """Print the runs of a sweep as a table, with the best first."""
    keys, first = list(ranking.trials[0].settings), ranking.trials[0]
    figures = list(dict.fromkeys([ranking.by, "loss", *task_metrics(first.best or {})]))
    rows = [["rank", *keys, *figures, "at step", "state"]]
    for place, trial in enumerate(ranking.trials, 1):
        settings = [json.dumps(trial.settings[key], ensure_ascii=False).strip('"') for key in keys]
        best = (
            [*(format_with_stderr(trial.best, name) for name in figures), f"{trial.best['step']:,}"]
            if trial.best
            else []
        )
        rows.append(
            [
                str(place) if best and not ranking.unranked_because else "",
                *settings,
                *(best or [""] * (len(figures) + 1)),
                trial.state[:80],
            ]
        )
    print()
    print_columns(rows)
    if ranking.unranked_because:
        print(printable(f"\nThe runs are not ranked, as {ranking.unranked_because}"))
    elif first.best:
        print(printable(f"\nThe best model is {RunFolder(first.output).best}"))
    if any(trial.best and trial.best.get("is_training_score") for trial in ranking.trials):
        print("These are training scores, as the held-out data is trained on.")
    if ranking.report:
        print(printable(f"The report is {ranking.report}"))


def print_columns(rows: list[list[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print(printable("  ".join(map(str.ljust, row, widths)).rstrip()))


def show_machine(versions: dict[str, str], devices: list[str]) -> None:
    """Print the package versions and devices with which `treadle doctor` begins."""
    no_gpu = [] if devices[1:] else ["torch finds no GPU here, so these checks say nothing of one."]
    print(
        ", ".join(f"{name} {version}" for name, version in versions.items()),
        *devices,
        *no_gpu,
        "",
        sep="\n",
        flush=True,
    )


def show_check(check: tuple[str, bool, str]) -> None:
    """Print the result of one check of `treadle doctor`."""
    name, passed, detail = check
    print(f"{'ok' if passed else 'FAILED':<8}{name:<24}{detail}", flush=True)


def _passages(found: dict[str, Any]) -> list[tuple[str, list[int], list[bool], list[dict[str, Any]]]]:
    """Return the title, token ids, target mask and pictures of each example that `treadle inspect` shows."""
    passages = []
    for number, example in enumerate(() if "rows" in found else found["examples"], 1):
        label = f", labelled {str(example['label']).lower()}" if "label" in example else ""
        label = f", with the reference {example['reference']!r:.60}" if example.get("reference") else label
        sides = {f", {side}": example[side] for side in ("chosen", "rejected") if side in example} or {label: example}
        for kind, each in sides.items():
            title = f"{example['source']}, example {number}{kind}: {each['length']:,} tokens"
            passages.append((title, each["input_ids"], each["is_target"], each.get("pictures", [])))
    for number, row in enumerate(found.get("rows", ()), 1):
        is_target = [False, *(label >= 0 for label in row["labels"])]
        for part, (stop, length) in enumerate(zip(accumulate(row["lengths"]), row["lengths"], strict=True), 1):
            title = f"row {number} ({row['source']}), part {part} of {len(row['lengths'])}: {length:,} tokens"
            own, pictures = slice(stop - length, stop), row["pictures"][part - 1] if "pictures" in row else []
            passages.append((title, row["input_ids"][own], is_target[own], pictures))
    return passages
