"""Randomness where there should be none: in evaluation, and in data beyond the reach of the seed."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from itertools import islice
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.data import DataLoader, IterableDataset

from onward.base.clock import Clock
from onward.base.errors import listed
from onward.base.nested import leaves
from onward.base.seeding import reseed
from onward.data.feed import Feed
from onward.loop.experiment import plan_for
from onward.loop.training import Training
from onward.objects.baseline import Baseline, Scope
from onward.objects.digests import Digests, differing, digests_of, digests_of_objects, outermost
from onward.objects.values import seed_generator
from onward.objects.watched import Root
from onward.tools.check.calls import Call, watching
from onward.tools.check.report import Finding
from onward.tools.sandbox import ObjectWalker


def _fetch(loader: DataLoader[Any], indices: Any, own: Baseline) -> Digests:
    reseed(0)
    for generator in own.generators.values() if loader.num_workers else ():
        seed_generator(generator, 0)
    dataset = loader.dataset
    if loader.batch_sampler is None:
        return digests_of(loader.collate_fn(dataset[indices]))
    fetch_many = getattr(dataset, "__getitems__", None)
    return digests_of(loader.collate_fn(fetch_many(indices) if fetch_many else [dataset[index] for index in indices]))


def unseeded_data(feeds: Mapping[str, Feed], reach: ObjectWalker) -> Iterator[Finding]:
    """Fetches batches twice under one seed, in this process: each new worker would hide it behind a fresh copy.

    A run saves the dataset's state unless workers have it, and then seeds its generators. Both are done here too.
    """
    for name, feed in feeds.items():
        loader = feed.data
        if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
            continue
        if hasattr(loader, "state_dict"):  # it may well save its dataset's generator
            continue
        try:
            batches = list(islice(loader.sampler if loader.batch_sampler is None else loader.batch_sampler, 2))
            own = Baseline(Scope(nn.Module(), reach.code, data=[(name, loader)]), room=0, roots=[Root.DATA])
            first = [_fetch(loader, indices, own) for indices in batches]
            for watched in () if loader.num_workers else own.watched.values():
                watched.reset(watched.differing())
            before = digests_of_objects(reach)
            if first == [_fetch(loader, indices, own) for indices in batches]:
                continue
        except Exception:  # it may work in a worker only; the rehearsal tells if it does not work at all
            continue
        after = digests_of_objects(reach)
        changed = outermost(differing(before[1] | before[0], after[1] | after[0]))
        yield Finding(
            "data",
            f"the {name} data gives other values when a batch is fetched again under the same seed"
            + (f"; fetching changes {listed(changed)}" if changed else ""),
            "No checkpoint reaches what a dataset counts in its workers, or a generator that it makes anew without a "
            "seed. Draw from torch.rand, np.random or random, which onward seeds, and change no sample in place.",
        )


class _DropoutSpy(TorchFunctionMode):
    active = False

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if "dropout" in getattr(func, "__name__", ""):
            self.active |= bool(kwargs.get("training") and kwargs.get("p"))
        elif getattr(func, "__name__", "") == "scaled_dot_product_attention":
            self.active |= bool(kwargs.get("dropout_p"))
        return func(*args, **kwargs)


def _has_signal(call: Call) -> bool:
    """A module that is only told how many samples to make is a generator, and has to draw."""
    return any(isinstance(leaf, Tensor) and leaf.is_floating_point() for leaf in leaves(call.inputs))


def unsteady_evaluation(training: Training) -> Iterator[Finding]:
    trainer = training.experiment
    plans = trainer.validations[:1] or ([] if trainer.test is None else [plan_for(trainer, trainer.test)])
    for plan in plans:
        with closing(training.evaluator(plan, "val")) as evaluator:
            name = next(iter(evaluator.readers))
            first, second = (digests_of(evaluator.score(name, name, Clock())[0]) for _ in range(2))
            with watching(training) as calls, _DropoutSpy() as dropout:
                evaluator.rehearse(name)
        drawing = [call.path for call in calls if call.drew and _has_signal(call)]
        if names := differing(first, second):
            yield Finding(
                "evaluation",
                f"the same weights score differently each time: {name}{names[0]} is {first.get(names[0])} and then "
                f"{second.get(names[0])}",
                "The model, the review or the data keeps state or has a generator of its own. Leave that alone "
                "unless ctx.training or self.training is true; on a GPU, keep deterministic kernels on.",
            )
        elif dropout.active:
            yield Finding(
                "evaluation",
                f"dropout is active in evaluation, in {drawing[0] if drawing else 'the review'}",
                "Use nn.Dropout, or pass training=self.training to F.dropout, and do not call train() in the review.",
            )
        elif drawing:
            yield Finding(
                "evaluation",
                f"{drawing[0]} draws random numbers in evaluation, so its scores depend on the seed",
                "Unless it is meant to sample, as a VAE is, draw only if self.training.",
                fault=False,
            )
