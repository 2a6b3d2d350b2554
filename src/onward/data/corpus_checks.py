"""What a run must know of a mix or a packed dataset in its data: its settings, and whether its loader suits it."""

from typing import Any

from torch.utils.data import DataLoader, DistributedSampler, RandomSampler

from onward.base.errors import UsageError
from onward.data.corpus.mixed import Mixed, origin
from onward.data.corpus.packed import Packed
from onward.data.source import parts_of
from onward.data.unreadable import LeftOut

_MOST_SHUFFLED = 10**9  # torch lists every index of an epoch to shuffle it


def corpus_settings(data: Any, prefix: str) -> dict[str, Any]:
    """Gives the settings of each mix and each packed dataset, at any depth. A resumed run is compared by them."""
    settings: dict[str, Any] = {}
    found = [part for part in parts_of(data, into_mixes=False) if isinstance(part, Mixed | Packed)]
    for number, part in enumerate(found):
        label = f"{prefix}.{type(part).__name__.lower()}{number or ''}"
        settings |= {f"{label}.{name}": value for name, value in part.settings().items()}
        if isinstance(part, Packed):
            settings |= corpus_settings(part.documents, label)
            continue
        for name, source in part.sources.items():
            settings |= corpus_settings(source, f"{label}.{name}")
    return settings


def check_not_reshuffled(loader: DataLoader[Any], name: str, *, trains: bool) -> None:
    mix, sampler = loader.dataset, loader.sampler
    shuffles = isinstance(sampler, RandomSampler) or (isinstance(sampler, DistributedSampler) and sampler.shuffle)
    if not (isinstance(mix, Mixed) and shuffles):
        return
    fault, cure = f"the {name} loader shuffles a mix", "a mix is shuffled already, so leave out shuffle=True"
    if len(mix) > _MOST_SHUFFLED and not getattr(sampler, "replacement", False):
        raise UsageError(f"{fault} of {len(mix):,} samples, whose indices would not fit into memory; {cure}")
    if mix.weights_change and trains:
        raise UsageError(f"{fault}, so its weights would not change at their positions; {cure}")


def located(left_out: list[LeftOut], dataset: Any) -> list[LeftOut]:
    """Names each sample of a mix by its source and its index there, since each pass meets it at another position."""

    def in_source(sample: LeftOut) -> LeftOut:
        names, _, index = origin(dataset, sample.sample)
        return LeftOut(index, sample.error, "/".join(names))

    def is_position(index: int | str) -> bool:
        return isinstance(index, int) and index < len(dataset)  # a stored one may be of a longer mix

    if not any(isinstance(part, Mixed) for part in parts_of(dataset)):
        return left_out
    return [sample if sample.source or not is_position(sample.sample) else in_source(sample) for sample in left_out]
