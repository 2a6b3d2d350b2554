"""Follows an index through mixes, subsets and concatenations to the dataset that holds the sample."""

from bisect import bisect_right
from collections.abc import Mapping
from fractions import Fraction
from numbers import Integral
from typing import Any

from torch.utils.data import ConcatDataset, Subset

from onward.data.corpus.mixed import Mixed
from onward.data.corpus.packed import Packed


def origin(dataset: Any, index: Any) -> tuple[list[str], Any, Any]:
    """Gives the names of the sources on the way, the dataset at its end, and the sample's index there."""
    names = []
    while isinstance(index, Integral):
        index = int(index)
        if isinstance(dataset, Mixed):
            number, index = dataset.locate(index)
            name, dataset = list(dataset.sources.items())[number]
            names.append(name)
        elif type(dataset) is Subset:
            dataset, index = dataset.dataset, int(dataset.indices[index])
        elif type(dataset) is ConcatDataset:
            starts = [0, *dataset.cumulative_sizes]
            number = bisect_right(starts, index % len(dataset)) - 1
            dataset, index = dataset.datasets[number], index % len(dataset) - starts[number]
            names.append(f"part {number}")
        else:
            break
    return names, dataset, index


def documents_in(dataset: Any, index: Any) -> list[str]:
    """Lists the documents of a packed window, each as its index, with its source in front if it has one."""
    if not isinstance(dataset, Packed) or dataset.is_flat:
        return []
    origins = (origin(dataset.documents, row) for row, *_ in dataset.pieces(index))
    return ["/".join([*names, str(row)]) for names, _, row in origins]


def recorded_mix(settings: Mapping[str, Any], label: str) -> Mixed:
    """Rebuilds the mix that a run's settings describe, over sources that have nothing but their lengths."""
    plan = [(0, settings[f"{label}.weights"])]
    changes = {key.removeprefix(f"{label}.weights from "): shares for key, shares in settings.items()}
    plan += sorted((int(first), shares) for first, shares in changes.items() if first.isdigit())
    sources = {name: range(settings[f"{label}.{name}.length"]) for _, shares in plan for name in shares}
    weights = [(first, {name: Fraction(shares.get(name, 0)) for name in sources}) for first, shares in plan]
    return Mixed(sources, weights, settings[f"{label}.size"], settings[f"{label}.seed"])
