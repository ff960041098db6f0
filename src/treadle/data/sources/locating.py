"""Finding the files that a source names: a path, a glob, a folder, a Megatron prefix or a Hugging Face data set."""

import glob
import json
import os
import re
import tempfile
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from treadle.data.sources.fields import field_name
from treadle.data.sources.hub import hub_split
from treadle.data.sources.readers import COMPRESSIONS, CONTAINERS, container_of, suffix_of, text_blocks
from treadle.errors import InputError
from treadle.files import RUN_LOCK, default_cache, digest, sha256, write_text, writing
from treadle.pictures.decoding import SUFFIXES
from treadle.privacy import Readers
from treadle.recipe.schema import Data, Source
from treadle.wording import counted

SPLIT_NAMES = {
    "train": ["train"],
    "valid": ["validation", "valid", "val", "dev", "eval", "test"],
    "test": ["test"],
}
BUILT_IN = "builtin:python-help"
BUILT_IN_WITH_REPEATS = "builtin:python-help-with-repeats"  # the text of runs that began on an earlier token store
NOT_DATA = {"readme", "license", "dataset_info", "dataset_infos"}


@dataclass(frozen=True)
class Located:
    """A source whose files have been found."""

    name: str
    files: tuple[Path, ...]
    columns: dict[str, str]
    note: str = ""  # which files were taken, where there was a choice
    picture_column: str = ""  # the column that the source's `columns` give for `image`
    rows: int | None = None  # the most rows to read

    @property
    def container(self) -> str:
        return container_of(self.files[0])

    def with_columns(self, columns: Mapping[str, str]) -> "Located":
        """Return the source with these `columns`, of which that for `image` or `images` is kept apart."""
        others = {name: column for name, column in columns.items() if field_name(name) not in ("image", "images")}
        return replace(
            self, columns=others, picture_column=min(map(columns.__getitem__, columns.keys() - others), default="")
        )

    def __str__(self) -> str:
        more = len(self.files) - 1
        return str(self.files[0]) + (f" (and {more} more)" if more else "")


Sources = dict[str, list[Located]]
"""The located sources of each split: train, valid and test."""


def locate_all(data: Data) -> Sources:
    return {split: locate(getattr(data, split), split) for split in SPLIT_NAMES}


def locate(sources: Sequence[Source], role: str) -> list[Located]:
    """Find the files of each source, and give each source a distinct name.

    `role` is train, valid or test, and chooses among the splits of a data set that has several.
    """
    located: dict[str, Located] = {}
    for source in sources:
        if source.name in located:
            raise InputError(f"Two sources are named {source.name}. Give each its own name.")
        path = Path("python-help" if source.path in (BUILT_IN, BUILT_IN_WITH_REPEATS) else source.path)
        stem = source.name or (path.with_suffix("") if path.suffix in COMPRESSIONS else path).stem or source.path
        names = (stem if number == 1 else f"{stem}-{number}" for number in range(1, len(sources) + 1))
        name = next(name for name in names if name not in located)
        files, note = _files(source, role)
        located[name] = found = Located(name, tuple(files), {}, note, rows=source.rows).with_columns(source.columns)
        if source.columns and found.container in ("text", "megatron"):
            raise InputError(f"{source.path} has no columns. Remove `columns` from this source.")
        if source.rows and found.container in ("text", "megatron"):
            raise InputError(f"{source.path} is not made of rows. Remove `rows`, or give a shorter file.")
    return list(located.values())


def is_hub_id(path: str) -> bool:
    """Return whether a path is a hub id of the form `owner/name`, and not likely to be a mistyped local path."""
    owner = Path(path).parent
    return (
        bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", path))
        and not owner.exists()
        and suffix_of(Path(path)) not in CONTAINERS
    )


def _files(source: Source, role: str) -> tuple[list[Path], str]:
    """Return a source's files, and a note on which were taken if there was a choice."""
    path = Path(source.path)
    passed_over = 0
    if source.path in (BUILT_IN, BUILT_IN_WITH_REPEATS):
        return [_python_help_file(source.path == BUILT_IN_WITH_REPEATS)], ""
    if is_hub_id(source.path):
        files, name, names = hub_split(source, role, partial(_split, source, role))
        return files, _split_note(name, names, role)
    if source.subset:
        raise InputError(f"{path} is not a hub data set. Remove `subset` from this source.")
    if (path / "dataset_dict.json").is_file():
        splits = {name: _saved_dataset(path / name) for name in _listing(path / "dataset_dict.json", "splits")}
    elif path.is_dir() and not (path / "state.json").is_file() and not _is_megatron_prefix(path):
        splits, passed_over = _folder_splits(path)
    elif source.split:
        raise InputError(f"{path} has no named splits. Remove `split` from this source; shares go in data.split.")
    else:
        return _saved_dataset(path) if (path / "state.json").is_file() else _plain_files(source.path), ""
    name = _split(source, role, splits)
    notes = [_split_note(name, splits, role)]
    if passed_over:
        notes.append(f"{counted(passed_over, 'file')} in the folder {'is' if passed_over == 1 else 'are'} not read")
    return splits[name], "; ".join(filter(None, notes))


def _split_note(name: str, splits: Collection[str], role: str) -> str:
    is_obvious = len(splits) == 1 and name in ("", *SPLIT_NAMES[role])
    return "" if is_obvious else f"using its {name} split, of {', '.join(splits)}"


def python_help() -> str:
    """Return Python's built-in help as a sample text. Its topics overlap, so each paragraph is taken only once."""
    from pydoc_data.topics import topics

    paragraphs = (paragraph for text in topics.values() for paragraph in re.split(r"\n{2,}", text.strip("\n")))
    return "\n\n".join({" ".join(paragraph.split()): paragraph for paragraph in paragraphs}.values()) + "\n"


def _python_help_file(with_repeats: bool) -> Path:
    """Return the file in the cache that holds the text of Python's help, writing it if need be."""
    from pydoc_data.topics import topics

    text = "\n".join(topics.values()) if with_repeats else python_help()
    file = default_cache() / "builtin" / digest(text) / "python-help.txt"
    if not file.exists():
        with writing(file):
            write_text(file, text)
    return file


def is_built_in(file: Path) -> bool:
    """Return whether a file is treadle's copy of a built-in text, which is public wherever the cache lies."""
    return file.is_relative_to(default_cache() / "builtin")


def _split(source: Source, role: str, splits: Collection[str]) -> str:
    for name in [source.split] if source.split else [*SPLIT_NAMES[role], *(splits if len(splits) == 1 else [])]:
        if name in splits:
            return name
    raise InputError(
        f"{source.path} has no {source.split or role} split. "
        f"Choose one of {', '.join(splits)}, as in {{path: {source.path}, split: {next(iter(splits), 'NAME')}}}."
    )


def _saved_dataset(folder: Path) -> list[Path]:
    files = [folder / entry["filename"] for entry in _listing(folder / "state.json", "_data_files")]
    if not files:
        raise InputError(f"The data set {folder} is empty.")
    return files


def _listing(file: Path, key: str) -> list:
    try:
        return json.loads(file.read_bytes())[key]
    except (OSError, ValueError, KeyError, TypeError):
        raise InputError(f"{file} is not as `save_to_disk` writes it. Save the data set again.") from None


def _folder_splits(folder: Path) -> tuple[dict[str, list[Path]], int]:
    """Return a folder's data files by split, and the number of its other files.

    The splits come from the files' paths. If those do not show a training split and another, all files are under "".
    """
    others = _each_once(file for file in _walk(folder) if not _is_picture(file))
    found = [file for file in others if file.stem.lower() not in NOT_DATA and file.suffix != ".bin"]
    files = [file for file in found if suffix_of(file) in CONTAINERS]
    if not files and (listings := _picture_listings(folder)):
        return listings, len(found)
    if files and all(map(_is_caption, files)):
        return _picture_listings(folder), len(found) - len(files)
    if files and all(file.suffix == ".txt" for file in files):
        strays = [file for file in files if not _is_caption(file)]
        if 2 * len(strays) <= len(files) or sum(map(_is_picture, _walk(folder))) > 2 * len(files):
            raise InputError(
                f"The folder {folder} is mostly pictures, and {strays[0]} is the caption of none. Move that file away, "
                f"or to train on the texts alone, name them as '{folder}/**/*.txt'."
            )
    if not files:
        raise InputError(f"The folder {folder} holds no data files ({', '.join(CONTAINERS)}). For others, use a glob.")
    splits: dict[str, list[Path]] = {}
    paths = [file.relative_to(folder) for file in files]
    are_titles = _are_titles(paths)
    for file, path in zip(files, paths, strict=True):
        splits.setdefault(_split_named_by(path.parent if are_titles else path), []).append(file)
    splits = (
        {name: splits[name] for name in sorted(splits) if name}
        if "train" in splits and len(splits.keys() - {""}) > 1
        else {"": files}
    )
    passed_over = len(found) - sum(map(len, splits.values()))
    return {name: _one_kind(files, str(folder)) for name, files in splits.items()}, passed_over


def _is_picture(file: Path) -> bool:
    return file.suffix.lower() in SUFFIXES


def _is_caption(file: Path) -> bool:
    suffixes = (*SUFFIXES, *map(str.upper, SUFFIXES))
    return file.suffix == ".txt" and any(file.with_suffix(suffix).exists() for suffix in suffixes)


def _picture_listings(folder: Path) -> dict[str, list[Path]]:
    """Write a file of rows to the cache for each split of a folder that holds only pictures, and return them.

    A picture's row has the `text` of the .txt file of its name, or else the name of its subfolder as its `label`.
    """
    listings: dict[str, list[Path]] = {}
    scratch = default_cache() / "listings"
    with writing(scratch), ExitStack() as stack:
        scratch.mkdir(parents=True, exist_ok=True)
        drafts, streams = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=scratch))), {}
        for inner, names in _folders(folder):
            parts = inner.relative_to(folder).parts
            split = parts[0].lower() if parts and parts[0].lower() in ("train", *SPLIT_NAMES["valid"]) else ""
            for name in sorted(name for name in names if name[0] != "." and _is_picture(Path(name))):
                row, caption = {"image": str(inner.absolute() / name)}, (inner / name).with_suffix(".txt")
                if caption.is_file():
                    row["text"] = "".join(text_blocks(caption)).strip()
                elif parts[bool(split) :]:
                    row["label"] = parts[-1]
                if split not in streams:
                    streams[split] = stack.enter_context((drafts / f"{split}.jsonl").open("w", encoding="utf-8"))
                streams[split].write(json.dumps(row) + "\n")
        if "" in streams and len(streams) > 1:
            raise InputError(f"{folder} has pictures beside its {max(streams)} folder. Move them, or name one split.")
        for split, stream in streams.items():
            stream.close()
            listing = scratch / sha256(draft := Path(stream.name))[:32] / f"{folder.resolve().name}.jsonl"
            listing.parent.mkdir(exist_ok=True)
            if not listing.exists():
                Readers.of([folder]).restrict(draft)
                draft.replace(listing)
            listings[split] = [listing]
    return listings


def _split_named_by(path: Path) -> str:
    words = re.findall("[a-z]+", str(path).lower())
    return next((word for word in words if word in ("train", *SPLIT_NAMES["valid"])), "")


def _are_titles(files: list[Path]) -> bool:
    """Return whether the file names with a word such as "train" or "test" in them are titles, and not splits.

    They are taken as titles, as of books, if all are text files with names of three words or more, and no two names
    differ only in that word.
    """
    splits_by_stem: dict[tuple[str, ...], set[str]] = {}
    for file in files:
        if split := _split_named_by(Path(file.name)):
            words = [word for word in re.findall("[a-z]+", file.name.partition(".")[0].lower()) if word != "of"]
            if container_of(file) != "text" or len(words) < 3:
                return False
            splits_by_stem.setdefault(tuple(word for word in words if word != split), set()).add(split)
    return all(len(splits) == 1 for splits in splits_by_stem.values())


def _is_megatron_prefix(path: Path) -> bool:
    if not Path(f"{path}.idx").exists() and not Path(f"{path}.bin").exists():
        return False
    # Megatron keeps a cache in a folder of the prefix's name.
    if path.is_file() or (path.is_dir() and any(entry.name != "cache" for entry in path.iterdir())):
        raise InputError(f"{path} is both a path and a Megatron prefix. Name {path}.idx, or use a glob for the other.")
    return True


def _plain_files(pattern: str) -> list[Path]:
    path = Path(pattern)
    if _is_megatron_prefix(path):
        return [Path(f"{path}.idx"), Path(f"{path}.bin")]
    matches = [path] if path.exists() else _matches(path)
    files = {file.with_suffix(".idx") if file.suffix == ".bin" else file for file in matches if file.is_file()}
    if not files:
        raise InputError(f"{pattern}: no such file. Relative paths start from {Path.cwd()}.")
    return _one_kind(_each_once(files), pattern)


def _matches(pattern: Path) -> Iterator[Path]:
    """Return the paths that match a glob. Leading folders that exist are taken literally, even with `[` or `*`."""
    root = next(parent for parent in pattern.parents if parent.is_dir())
    return _expand(root, pattern.relative_to(root).parts)


def _expand(folder: Path, parts: Sequence[str]) -> Iterator[Path]:
    """Yield the matches of a glob's parts as `glob.glob` does, except that `**` never follows links in circles."""
    if "**" not in parts:
        yield from (folder / name for name in glob.glob("/".join(parts), root_dir=folder))  # noqa: PTH207
        return
    before, after = parts[: parts.index("**")], parts[parts.index("**") + 1 :]
    for top in _expand(folder, before) if before else [folder]:
        for inner, _ in _folders(top) if top.is_dir() else ():
            yield from _expand(inner, after or ["*"])


def _each_once(files: Iterable[Path]) -> list[Path]:
    """Return the files without duplicates. Of several paths to one file, a real path is preferred to a link."""
    unique: dict[str, Path] = {}
    for file in sorted(files, key=lambda file: (file.is_symlink(), _natural_order(file))):
        unique.setdefault(os.path.realpath(file), file)
    return list(unique.values())


def _one_kind(files: list[Path], pattern: str) -> list[Path]:
    """Return the files in reading order. Raise InputError if text, rows and Megatron files are mixed."""
    containers = set(map(container_of, files))
    if "megatron" in containers:
        if len(files) > 1:
            raise InputError(f"{pattern} holds Megatron files among others. List each prefix as a source of its own.")
        return [files[0], files[0].with_suffix(".bin")]
    if "text" in containers and len(containers) > 1:
        raise InputError(f"{pattern} mixes plain text with files of rows. Select one kind with a glob.")
    return sorted(files, key=_natural_order)


def _walk(folder: Path) -> Iterator[Path]:
    """Yield the files below a folder, except hidden ones, such as editors' copies, and those in runs' folders."""
    for inner, names in _folders(folder):
        yield from (inner / name for name in names if name[0] != ".")


def _folders(top: Path) -> Iterator[tuple[Path, list[str]]]:
    """Yield each folder from `top` down with the names of its files, once, however many links lead to it."""

    def unreadable(error: OSError) -> None:
        raise InputError(f"Can't read {error.filename}: {error.strerror}. Fix its permissions, or use a glob.")

    real_top = top.resolve()
    seen = {real_top}
    for root, folders, names in os.walk(top, onerror=unreadable, followlinks=True):
        yield Path(root), names
        kept = []
        for inner in sorted((Path(root, name) for name in folders), key=lambda path: (path.is_symlink(), path)):
            is_hidden = inner.name[0] == "." or os.path.exists(inner / RUN_LOCK)  # noqa: PTH110
            # A link to a folder above would bring in that folder's other contents.
            if not is_hidden and (real := inner.resolve()) not in seen and not real_top.is_relative_to(real):
                seen.add(real)
                kept.append(inner.name)
        folders[:] = kept


def _natural_order(path: Path) -> list[str | int]:
    """Return a sort key under which part-2 comes before part-10."""
    return [int(part) if place % 2 else part for place, part in enumerate(re.split(r"([0-9]+)", str(path)))]
