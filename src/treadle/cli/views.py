"""`treadle inspect`, `plan` and `doctor` for a person."""

from itertools import accumulate, groupby
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from treadle.errors import printable

SHOWN_TOKENS = 2048


def show_inspection(found: dict[str, Any], tokenizer: Any) -> None:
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
    for title, ids, is_target in _passages(found):
        text = Text()
        for predicted, run in groupby(zip(ids[:SHOWN_TOKENS], is_target, strict=False), lambda pair: pair[1]):
            piece = printable(tokenizer.decode([token for token, _ in run]))
            text.append(f"⟦{piece}⟧" if predicted and not has_colour else piece, "green" if predicted else "dim")
        shown = f", the first {SHOWN_TOKENS:,} shown" * (len(ids) > SHOWN_TOKENS)
        console.print(Text(f"\n── {printable(title)}{shown}", "bold"), text, sep="\n", soft_wrap=True)


def show_plan(plan: dict[str, Any]) -> None:
    def count(key: str) -> str:
        return "unknown without the data" if plan[key] is None else f"{plan[key]:,}"

    batch = f" of {plan['global_batch']:,} rows, each up to {plan['seq_len']:,} tokens" if plan["global_batch"] else ""
    epochs = [f"{share:.3g} of {printable(name)}" for name, share in (plan["epochs_by_source"] or {}).items()]
    facts = {
        "Parameters": f"{count('parameters')}, of which {count('trainable_parameters')} train",
        "Steps": count("steps") + batch * bool(plan["steps"]),
        "Tokens": count("tokens"),
        "Epochs": ", ".join(epochs) or count("epochs"),
        "Runs on": plan["setup"],
    }
    sizes = plan["memory_bytes_by_part"] | {
        "peak": plan["peak_memory_bytes"],
        "available": plan["available_memory_bytes"],
    }
    print(*(f"{name:<12}{text}" for name, text in facts.items()), "\nMemory of one rank, in GiB", sep="\n")
    print(*(f"  {name:<16}{size / 2**30:>9,.2f}" for name, size in sizes.items()), sep="\n")
    print("\nIt fits." if plan["fits"] else "\nIt does not fit. To need less:", *plan["advice"], sep="\n  ")


def show_machine(versions: dict[str, str], devices: list[str]) -> None:
    print(", ".join(f"{name} {version}" for name, version in versions.items()), *devices, "", sep="\n", flush=True)


def show_check(check: tuple[str, bool, str]) -> None:
    name, passed, detail = check
    print(f"{'ok' if passed else 'FAILED':<8}{name:<24}{detail}", flush=True)


def _passages(found: dict[str, Any]) -> list[tuple[str, list[int], list[bool]]]:
    if "rows" not in found:
        return [
            (
                f"{example['source']}, example {number}: {example['length']:,} tokens",
                example["input_ids"],
                example["is_target"],
            )
            for number, example in enumerate(found["examples"], 1)
        ]
    passages = []
    for number, row in enumerate(found["rows"], 1):
        is_target = [False, *(label >= 0 for label in row["labels"])]
        for part, (stop, length) in enumerate(zip(accumulate(row["lengths"]), row["lengths"], strict=True), 1):
            title = f"row {number} ({row['source']}), part {part} of {len(row['lengths'])}: {length:,} tokens"
            passages.append((title, row["input_ids"][stop - length : stop], is_target[stop - length : stop]))
    return passages
