"""Fetching one split of a data set on the Hugging Face Hub, or only its first rows, as Arrow files.

`datasets.load_dataset` downloads every split, whichever is asked for. It is used only where that costs nothing more.
"""

import json
import logging
import shutil
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from treadle.errors import InputError, TreadleError, first_line
from treadle.files import build_once, digest
from treadle.recipe.schema import Source

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
SUMMARY = "split.json"
BATCH_ROWS = 256


class HubSplit(NamedTuple):
    files: list[Path]
    name: str
    names: list[str]  # of all the data set's splits


def hub_split(source: Source, role: str, choose: Callable[[Collection[str]], str]) -> HubSplit:
    """Return the files of the split that `choose` picks by name, downloading what the cache of `datasets` lacks.

    If the Hub can't be reached, the newest earlier download for the same request is used.
    """
    import datasets

    folder = Path(datasets.config.HF_DATASETS_CACHE) / "treadle" / "splits"
    request = digest(FORMAT_VERSION, source.path, source.subset, source.split or role, source.rows)
    earlier = sorted(folder.glob(f"{request}-*/{SUMMARY}"), key=lambda file: file.stat().st_mtime)
    try:
        try:
            builder = datasets.load_dataset_builder(source.path, source.subset)
        except ConnectionError:
            if not earlier:
                raise
            return _stored(earlier[-1].parent)
        listed = builder.config.data_files  # There are none if `datasets` has fallen back on its own cache.
        if not listed and earlier:
            return _stored(earlier[-1].parent)
        if not listed or (len(listed) == 1 and not source.rows) or Path(builder.cache_dir).is_dir():
            splits = _whole(source.path, source.subset)
            return HubSplit(splits[name := choose(splits)], name, list(splits))
        name = choose(names := list(map(str, listed)))
        builder.config.data_files = type(listed)({name: listed[name]})
        download = partial(_download, builder, source, {"name": name, "names": names})
        return _stored(build_once(folder / f"{request}-{digest(listed[name], listed[name].origin_metadata)}", download))
    except TreadleError:
        raise
    except Exception as error:  # not found, no network, a subset is needed, and more
        reason = first_line(error)
        raise InputError(f"{source.path} is no file here, and loading it as a hub data set failed: {reason}") from None


@cache
def _whole(path: str, subset: str | None) -> dict[str, list[Path]]:
    import datasets

    splits = datasets.load_dataset(path, subset)
    return {str(name): [Path(file["filename"]) for file in rows.cache_files] for name, rows in splits.items()}


def _stored(folder: Path) -> HubSplit:
    return HubSplit(sorted(folder.glob("*.arrow")), **json.loads((folder / SUMMARY).read_bytes()))


def _download(builder: Any, source: Source, summary: dict[str, Any], folder: Path) -> None:
    """Write the one split that `builder` has left, or its first rows, to `folder`."""
    extent = f"the first {source.rows:,} rows of " if source.rows else ""
    log.info("Downloading %sthe %s split of %s", extent, summary["name"], source.path)
    if source.rows:
        _write_tables(_first_rows(builder, summary["name"], source.rows), folder)
    else:  # The sizes in the data set's card would not be met by one split.
        builder.download_and_prepare(str(scratch := folder / "scratch" / "prepared"), verification_mode="no_checks")
        for file in scratch.glob("*.arrow"):
            file.rename(folder / file.name)
        shutil.rmtree(scratch.parent)
    if not any(folder.glob("*.arrow")):
        raise InputError(f"The {summary['name']} split of {source.path} is empty. Choose another.")
    (folder / SUMMARY).write_text(json.dumps(summary))


def _first_rows(builder: Any, split: str, rows: int) -> Iterator[Any]:
    """Stream the first rows of a split as Arrow tables, with the bytes of any pictures."""
    import pyarrow.dataset
    from datasets.table import embed_table_storage

    if hasattr(builder.config, "fragment_scan_options"):  # Parquet would otherwise be read far ahead.
        builder.config.fragment_scan_options = pyarrow.dataset.ParquetFragmentScanOptions(pre_buffer=False)
    for table in builder.as_streaming_dataset(split).with_format("arrow").iter(min(rows, BATCH_ROWS)):
        yield embed_table_storage(table.slice(0, rows))
        if (rows := rows - len(table)) <= 0:
            return


def _write_tables(tables: Iterator[Any], folder: Path) -> None:
    """Write Arrow tables to files. A new file begins wherever the columns change."""
    import pyarrow

    with ExitStack() as stack:
        schema = None
        for number, table in enumerate(tables):
            if table.schema != schema:
                stack.close()
                file, schema = stack.enter_context((folder / f"{number:09}.arrow").open("wb")), table.schema
                writer = stack.enter_context(pyarrow.ipc.new_stream(file, schema))
            writer.write_table(table)
