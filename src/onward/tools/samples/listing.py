"""Lists the samples of a step, from the run's record of its mix or else from its recipe, and shows them."""

import json
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

from torch.utils.data import DataLoader

from onward.base.errors import OnwardWarning, UsageError, whole_number
from onward.base.nested import children, is_array
from onward.base.secrets import masked
from onward.base.seeding import reseed
from onward.config.names import Flags
from onward.core.feeding import data_settings, is_of_a_training_set
from onward.data.corpus.mixed import Mixed, origin
from onward.data.corpus.packed import Packed
from onward.data.feed import Feed, training_feeds
from onward.data.fingerprint import fingerprint
from onward.runs.formats import strict
from onward.runs.locate import open_run
from onward.runs.route import OutOfReachError
from onward.tools.restore import rebuilt
from onward.tools.samples.walk import Anchors, Batch, OtherData, batches_of_step
from onward.tools.status import aligned, printable

_MIX = "train.mixed"
_INSTEAD = (
    "without one, only the places of a mix in a plain DataLoader can be listed. In its script, "
    "onward.replay(RUN, STEP, trainer=trainer).batches has the step's batches"
)


@dataclass(frozen=True)
class Sample:
    """One sample of a step; or a whole batch, of data that has no indices. docs/debugging.md has the fields."""

    split: str
    epoch: int
    batch: int
    position: Any = None
    source: str | None = None
    index: Any = None
    documents: list[str] = field(default_factory=list)
    content: Any = None


def samples_of(run: str, step: int, flags: Flags = (), *, load: bool = False, trust_code: bool = False) -> list[Sample]:
    """Lists a step's samples. With `load`, each has its content, drawn under the seed that it had in the run."""
    stored, step = open_run(run), whole_number("the step", step)
    try:
        return _samples_from(Anchors(stored, step), run, flags, load, trust_code)
    except OutOfReachError as reason:
        raise UsageError(f"the samples of step {step} of {stored.name} cannot be told: {reason}") from None


def _samples_from(anchors: Anchors, run: str, flags: Flags, load: bool, trust_code: bool) -> list[Sample]:
    recorded = _from_record(anchors)
    if recorded is not None and not load and not flags:
        return recorded
    feeds = training_feeds(rebuilt(run, flags, _INSTEAD, trust_code=trust_code)[0].data)
    # Weights that were changed for later positions are no obstacle, as the places themselves can be compared.
    _check_settings(feeds, anchors, but="" if recorded is None else _MIX)
    try:
        samples = [sample for batch in batches_of_step(feeds, anchors) for sample in _samples_in(batch, load)]
    except OtherData:
        raise OutOfReachError(
            f"the recipe's data does not go on from step {anchors.start.step} as the run's did"
        ) from None
    if recorded is not None and not all(map(_is_from, samples, recorded)):
        _check_settings(feeds, anchors)
    _warn_of_other_data(feeds, anchors)
    return samples


def _from_record(anchors: Anchors) -> list[Sample] | None:
    """Lists the samples of a mix from its stored settings, without the recipe or the corpus, where those suffice."""
    settings, marks = anchors.start.settings, anchors.info.data.get("train", {})
    is_mix = f"{_MIX}.weights" in settings and all(key.startswith("Mixed#0 ") for key in marks)
    if not is_mix or settings["train.chunks"] or not (size := settings["train.batch_size"]):
        return None
    mix = _recorded_mix(settings, _MIX)
    with suppress(OtherData):  # the loader had a sampler
        feed = Feed(DataLoader(mix, size), settings["train.batches"])
        batches = batches_of_step({"train": feed}, anchors, guessed=True)
        if len(mix) % size == 0 or (batches[0].epoch == 0 and batches[-1].number < len(mix) // size):
            return [sample for batch in batches for sample in _samples_in(batch, load=False)]
    return None  # a short batch is in play, which the loader may have dropped


def _is_from(sample: Sample, recorded: Sample) -> bool:
    """Tells whether a sample is the recorded one. The record does not follow a source that is itself a mix."""
    if sample.source != recorded.source:
        return f"{sample.source}".startswith(f"{recorded.source}/")
    return bool(sample.position == recorded.position and sample.index == recorded.index)


def _check_settings(feeds: Mapping[str, Feed], anchors: Anchors, but: str = "") -> None:
    then = {name: value for name, value in anchors.start.settings.items() if is_of_a_training_set(name)}
    now = data_settings(feeds)
    for name in then | now:
        compared = name.rpartition(".")[0] in feeds or name in now or name.startswith(_MIX)
        if compared and then.get(name) != now.get(name) and not (but and name.startswith(but)):
            raise OutOfReachError(
                f"{name} was {then.get(name)!r} there and is now {now.get(name)!r}; give the recipe's settings of "
                "that time as flags"
            )


def _warn_of_other_data(feeds: Mapping[str, Feed], anchors: Anchors) -> None:
    doubts = [f"later in the run, {change}" for change in anchors.later_changes[:3]]
    for split, feed in feeds.items():
        stored = anchors.info.data.get(split, {})
        if any(stored.get(key, mark) != mark for key, mark in fingerprint(feed.data).items()):
            doubts.append(f"the {split} data is not what the run had")
    if doubts:
        warnings.warn(f"the samples may have been others then: {'; '.join(doubts)}", OnwardWarning, stacklevel=1)


def _samples_in(batch: Batch, load: bool) -> Iterator[Sample]:
    place = batch.split, batch.epoch, batch.number
    if batch.dataset is None:
        yield Sample(*place, content=batch.content if load else None)
        return
    reseed(batch.seed)
    for position in batch.content:
        names, holder, index = origin(batch.dataset, position)
        content = _loaded(batch.dataset, position) if load else None
        yield Sample(*place, position, "/".join(names) or batch.split, index, _documents_in(holder, index), content)


def _loaded(dataset: Any, position: Any) -> Any:
    try:
        return dataset.as_text(position) if hasattr(dataset, "as_text") else dataset[position]
    except Exception as error:  # which may be just what the user is looking for
        return f"it cannot be read: {type(error).__name__}: {error}"


def _documents_in(dataset: Any, index: Any) -> list[str]:
    """Lists the documents of a packed window, each as its index, with its source in front if it has one."""
    if not isinstance(dataset, Packed) or dataset.is_flat:
        return []
    origins = (origin(dataset.documents, row) for row, *_ in dataset.pieces(index))
    return ["/".join([*names, str(row)]) for names, _, row in origins]


def _recorded_mix(settings: Mapping[str, Any], label: str) -> Mixed:
    """Rebuilds the mix that a run's settings describe, over sources that have nothing but their lengths."""
    plan = [(0, settings[f"{label}.weights"])]
    changes = {key.removeprefix(f"{label}.weights from "): shares for key, shares in settings.items()}
    plan += sorted((int(first), shares) for first, shares in changes.items() if first.isdigit())
    sources = {name: range(settings[f"{label}.{name}.length"]) for _, shares in plan for name in shares}
    weights = [(first, {name: Fraction(shares.get(name, 0)) for name in sources}) for first, shares in plan]
    return Mixed(sources, weights, settings[f"{label}.size"], settings[f"{label}.seed"])


def as_text(samples: Sequence[Sample], step: int, *, show: bool) -> str:
    first = samples[0]
    sources = Counter(sample.source for sample in samples).most_common()
    seen = ", ".join(f"{count} of {source}" for source, count in sources)
    if first.source is None:
        seen = "its data has no indices, so its batches are listed"
    table = [["BATCH", "POSITION", "SOURCE", "INDEX", "DOCUMENTS"]]
    for sample in samples:
        cells = [sample.batch, sample.position, sample.source, sample.index, " ".join(sample.documents)]
        table.append(["" if cell is None else printable(cell) for cell in cells])
    filled = [column for column in zip(*table, strict=True) if any(column[1:])]
    heading, *rows = aligned(list(zip(*filled, strict=True)))
    lines = [printable(f"step {step}, in epoch {first.epoch + 1} of {first.split}: {seen}"), heading]
    for row, sample in zip(rows, samples, strict=True):
        lines += [row, *(f"    {printable(line)}" for line in _lines(sample.content) if show)]
    return "\n".join(lines)


def _lines(content: Any) -> list[str]:
    """Shows a sample: tokens in full, and other arrays as their library abridges them."""
    fields = children(content)
    if fields is not None and not (isinstance(content, list) and all(type(item) is int for item in content)):
        return [f"{name}: {line}" for name, value in fields.items() for line in _lines(value)]
    if is_array(content) and content.ndim == 1 and "int" in str(content.dtype):
        content = content.tolist()
    return masked(str(content)).splitlines() or [""]


def as_json(samples: Sequence[Sample]) -> str:
    return "[\n" + ",\n".join(json.dumps(strict(_plain(sample))) for sample in samples) + "\n]"


def _plain(value: Any) -> Any:
    if hasattr(type(value), "tolist"):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if (fields := children(value)) is not None:
        return {str(name): _plain(item) for name, item in fields.items()}
    return value if isinstance(value, int | float | None) else masked(value if isinstance(value, str) else repr(value))
