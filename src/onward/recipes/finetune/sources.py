"""Finds the files of a data set: by a path, a glob, a folder with splits, or a name on the Hugging Face Hub."""

import glob
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from jsonargparse.typing import register_type
from tqdm.auto import tqdm

from onward import UsageError
from onward.extras import require
from onward.recipes.finetune.files import DataFiles, Problems, format_of, read_values
from onward.recipes.finetune.layouts import Columns, known_names

_HUB = "hf://datasets/"
_NAME = r"[A-Za-z0-9][\w.-]*/[\w.-]+(@[\w./-]+)?(:[\w.-]+){0,2}"
_USUAL_FOLDERS = ("data", "dataset", "datasets")
# The texts that accompany a data set. Only in capitals may the name go on: license_17.txt is one of a corpus.
_PAPERWORK = re.compile(r"(?i:readme|licen[cs]e|copying|notice|citation|changelog|requirements)\.|README|LICEN[CS]E")


class Source(str):
    """An absolute path or glob, or a name on the Hub after `hf://datasets/`, so that it holds in any directory.

    A folder or a name may be followed by `:SUBSET` and `:SPLIT`.
    """

    def __new__(cls, given: str | os.PathLike[str]) -> "Source":
        text = os.fspath(given)
        if not text.startswith(_HUB):
            is_name = isinstance(given, str) and _is_name(text)
            text = _HUB + text if is_name else os.path.abspath(os.path.expanduser(text))
        return super().__new__(cls, text)

    @property
    def is_on_the_hub(self) -> bool:
        return self.startswith(_HUB)


register_type(Source)

Data = list[Source] | Source | Path  # the first that fits reads and writes a setting


def _is_name(text: str) -> bool:
    """Tells a name on the Hub from a path. What may be a mistyped path is none, since the Hub would be told of it."""
    owner, path = text.partition("/")[0], Path(text.partition(":")[0])
    is_local = os.path.lexists(owner) or owner.lower() in _USUAL_FOLDERS or format_of(path) is not None
    return not is_local and re.fullmatch(_NAME, text) is not None


def sources_of(data: Data) -> tuple[Source, ...]:
    if not (sources := tuple(map(Source, data if isinstance(data, list | tuple) else [data]))):
        raise UsageError("a list of data files is empty")
    return sources


def files_of(sources: Sequence[Source], split: str, columns: Columns) -> tuple[Path, ...]:
    """Lists each file once. Of a folder or a name, `split` is taken unless the source names another."""
    return tuple(dict.fromkeys(file for source in sources for file in _files_of(source, split, columns)))


def _files_of(source: str, split: str, columns: Columns) -> list[Path]:
    place, words = source, list[str]()
    while not os.path.exists(place) and (named := re.fullmatch(r"(.+):([\w.-]+)", place)):
        place, words = named[1], [named[2], *words]
    if place.startswith(_HUB) or os.path.isdir(place):
        return _files_of_split(place, words, split, columns)
    if os.path.exists(source):
        return [Path(source)]
    if found := [Path(name) for name in sorted(glob.glob(source, recursive=True)) if os.path.isfile(name)]:
        return found
    if re.search(r"[*?[]", source):
        raise UsageError(f"no file matches {source}")
    raise UsageError(f"cannot read {source}: No such file or directory. For the Hub, write {_HUB}OWNER/NAME")


def _files_of_split(place: str, words: list[str], usual: str, columns: Columns) -> list[Path]:
    """Tells splits apart as `datasets` does: by the data set's card, or else by the names of its files."""
    require("a folder of data or a name on the Hub", "datasets", extra="finetune")
    folder = _downloaded(place, ["README.md"]) if place.startswith(_HUB) else Path(place)
    listed, words = _patterns_in_card(folder, place, words)
    if place.startswith(_HUB):
        wanted = listed[_chosen_split(list(listed), place, words, usual)] if listed else ["*"]
        folder = _downloaded(place, [form for pattern in wanted for form in (pattern, pattern.replace("**/", ""))])
    patterns = listed or _patterns_by_names(folder, place)
    split = _chosen_split(list(patterns), place, words, usual)
    if not (files := _matches(folder, patterns[split], columns)):
        raise UsageError(f"{place} has no file of JSON, Parquet, Arrow, CSV or text for the split {split}")
    rows = next((file for file in files if format_of(file) != "text"), None)
    if rows and not listed and (text := next(filter(_is_plain_text, files), None)):
        raise UsageError(
            f"{text} is plain text beside files of rows, and may be data or only notes; give the files to use as a "
            f"list, or as a glob such as '{rows.with_name('*' + rows.suffix)}'"
        )
    if not (listed or words) and (usual == "train" or split != usual):
        in_splits = _matches(folder, [pattern for of_split in patterns.values() for pattern in of_split], columns)
        for stray in sorted(set(_matches(folder, ["**"], columns)) - set(in_splits)):
            if _holds_rows(stray, columns):
                raise UsageError(
                    f"{stray} is named after no split, and would be left out; write {place}:{split} for that split "
                    "alone, or give the files as a glob or a list"
                )
    return files


def _holds_rows(path: Path, columns: Columns) -> bool:
    """Tells data from the tables and settings that may lie beside it, by the keys of its first value."""
    known = known_names(columns)
    with suppress(UsageError):
        for _, value in read_values(Problems(DataFiles(str(path), (path,))), known):
            return isinstance(value, dict) and not known.isdisjoint(value)
    return False


class _Bar(tqdm):  # type: ignore[type-arg]
    """Shows only on a terminal, and only for a download that takes a while."""

    def __init__(self, *arguments: Any, name: object = None, **options: Any) -> None:
        options.update(disable=None, delay=2, leave=False)
        super().__init__(*arguments, **options)


def _downloaded(place: str, patterns: list[str]) -> Path:
    """Fetches the files as they were published. `load_dataset` would change their rows, and report its use."""
    from huggingface_hub import snapshot_download

    name, _, revision = place.removeprefix(_HUB).partition("@")
    options: dict[str, Any] = {"revision": revision or None, "allow_patterns": patterns, "tqdm_class": _Bar}
    try:
        return Path(snapshot_download(name, repo_type="dataset", **options))
    except (OSError, ValueError) as error:
        reason = " ".join(str(error).split())
        raise UsageError(f"cannot get {name} from the Hugging Face Hub, and it is no path: {reason:.400}") from None


def _patterns_in_card(folder: Path, place: str, words: list[str]) -> tuple[dict[str, list[str]], list[str]]:
    """Gives each split's patterns in the subset that `words` name, if a card lists them, and the other words."""
    from datasets.data_files import sanitize_patterns
    from datasets.utils.metadata import MetadataConfigs
    from huggingface_hub import DatasetCardData, metadata_load
    from yaml import YAMLError

    try:
        card = metadata_load(folder / "README.md") if (folder / "README.md").is_file() else None
        subsets: Any = MetadataConfigs.from_dataset_card_data(DatasetCardData(configs=(card or {}).get("configs")))
    except (ValueError, YAMLError) as error:
        raise UsageError(f"the README.md of {place} has a broken header: {' '.join(str(error).split())}") from None
    if not subsets:
        return {}, words
    subset, words = (words[0], words[1:]) if words and words[0] in subsets else (None, words)
    if (subset := subset or subsets.get_default_config_name()) is None:
        raise UsageError(f"{place} has the subsets {', '.join(subsets)}; name one, as in {place}:{next(iter(subsets))}")
    inner, files = subsets[subset].get("data_dir") or "", subsets[subset].get("data_files")
    patterns = sanitize_patterns(files) if files else {}
    if inner and not patterns:
        raise UsageError(f"the subset {subset} of {place} lists no files; download it, and give its folder {inner}")
    return {str(split): [Path(inner, name).as_posix() for name in names] for split, names in patterns.items()}, words


def _patterns_by_names(folder: Path, place: str) -> dict[str, list[str]]:
    from datasets.data_files import get_data_patterns

    try:
        return {str(split): names for split, names in get_data_patterns(glob.escape(str(folder))).items()}
    except FileNotFoundError:
        raise UsageError(f"{place} holds no data file") from None


def _chosen_split(splits: list[str], place: str, words: list[str], usual: str) -> str:
    split = ":".join(words) or (splits[0] if len(splits) == 1 else usual)
    if split not in splits:
        raise UsageError(f"{place} has no split {split}, but {', '.join(splits)}; name one, as in {place}:{splits[0]}")
    return split


def _matches(folder: Path, patterns: list[str], columns: Columns) -> list[Path]:
    """Lists the data files that match."""
    from datasets.config import DATASET_STATE_JSON_FILENAME
    from datasets.data_files import resolve_pattern

    found: set[Path] = set()
    for pattern in patterns:
        try:
            found.update(map(Path, resolve_pattern(pattern, glob.escape(str(folder)))))
        except FileNotFoundError:
            continue
    found = {file for file in found if format_of(file) and not _is_paperwork(file)}
    # save_to_disk puts a JSON file of its own beside its tables, and `map` its results.
    if arrow := {file for file in found if file.suffix == ".arrow" and not file.name.startswith("cache-")}:
        apart = (file for file in found if not file.with_name(DATASET_STATE_JSON_FILENAME).exists())
        found = arrow | {file for file in apart if file.suffix != ".arrow" and _holds_rows(file, columns)}
    return sorted(found)


def _is_paperwork(path: Path) -> bool:
    return format_of(path) == "text" and (not path.stat().st_size or _PAPERWORK.match(path.name) is not None)


def _is_plain_text(path: Path) -> bool:
    """Tells it from JSON in a file that is named as a text. Only a whole text stands at line 0."""
    values = read_values(Problems(DataFiles(str(path), (path,))), ())
    return format_of(path) == "text" and next(values, (0, None))[0] == 0
