"""The audio recipe."""

import functools
import inspect
import os
import pkgutil
import re
import sys
from dataclasses import asdict, replace
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader

import onward
from onward import Compute, Context, Objective, Predict, Review, Trainer, UsageError, Validate
from onward.extras import keeps_warnings
from onward.recipes.audio.cache import FeatureCache
from onward.recipes.audio.clips import Clip
from onward.recipes.audio.corpus import Corpus, Encoding, Layout, Splitting, Training
from onward.recipes.audio.dataset import OverWindows, Spectrograms, fingerprint_of
from onward.recipes.audio.manifest import Columns
from onward.recipes.audio.model import ResidualCNN
from onward.recipes.audio.scores import THRESHOLD, macro_f1, tables
from onward.recipes.audio.sides import NEW_RUN, Sides
from onward.recipes.checks import TRUTH, require_below_one, require_not_negative, require_positive


@keeps_warnings
def audio(
    data: Path,
    *,
    epochs: int = 20,
    lr: float = 3e-3,
    batch_size: int | None = None,
    seed: int = 0,
    width: int = 16,
    receptive_field: int = 67,
    model: str | None = None,
    model_args: dict[str, Any] | None = None,
    mixup: float = 0.0,
    shift: float = 0.1,
    swa: bool = False,
    prune: float = 0.0,
    stratified: bool = False,
    multi_label: bool | None = None,
    separators: str = ";|,",
    path_column: str | None = None,
    label_column: str | None = None,
    audio_dir: Path | None = None,
    official_splits: bool | None = None,
    fold: int | None = None,
    test_data: Path | None = None,
    val_share: float = 0.1,
    test_share: float = 0.1,
    group: str | None = None,
    split_seed: int = 0,
    classes: list[str] | None = None,
    rate: int | None = None,
    mels: int | None = None,
    seconds: float | None = None,
    mean: float | None = None,
    std: float | None = None,
    cache: Path | None = None,
    workers: int = 0,
    save_every: str | None = None,
    device: str = "auto",
    capture: bool | None = None,
) -> Trainer:
    """Returns a trainer for audio classification or tagging, with a small residual CNN on log-mel spectrograms.

    Args:
        data: A manifest with the columns path, label and optionally split; or a folder with a subfolder per class.
        epochs: Passes over the training clips.
        lr: AdamW's peak learning rate.
        batch_size: Clips to a step. By default 32, or down to 4 so that a small set has 25 steps an epoch.
        seed: The random seed of the first weights, the data order and the augmentation.
        width: Channels of the CNN's first stage; the later ones have two and three times as many.
        receptive_field: The most frames (of 16 ms) and mel bands that one unit of the CNN may see.
        model: Your own model in place of the CNN, as package.module:Class. It is built as Class(number of classes)
            and maps (clips, 1, mels, frames) to logits.
        model_args: More keyword arguments for your model.
        mixup: Mixup's alpha, such as 0.2; 0 is off.
        shift: The largest random shift in time of a training clip, in seconds.
        swa: Stochastic weight averaging over the last 30 percent of the run. That average selects the best checkpoint.
        prune: The share of the weights to prune, such as 0.8.
        stratified: Give each batch the class shares of the whole training set.
        multi_label: Whether a clip can have several labels. By default only if lists stand under a heading such as
            labels; what looks like a list elsewhere is refused.
        separators: Each of these characters separates the labels in a cell of a multi-label manifest.
        path_column: The manifest's column of paths, if it has no usual heading.
        label_column: The manifest's column of labels, in place of the one with a usual heading.
        audio_dir: The folder with the manifest's recordings. By default it is looked for beside the manifest and
            one level up.
        official_splits: Split by a fold column, by validation_list.txt and testing_list.txt, or by tables beside the
            manifest, such as test.csv beside train.csv. By default wherever the data has them, unless group is set.
        fold: The fold to test on; the one before it validates. By default the highest.
        test_data: A manifest or folder to test on, in place of the test split of the data.
        val_share: The share of the training clips to validate on, if the data has no validation split.
        test_share: The share of the training clips to test on, if the data has no test split.
        group: A column, such as speaker, whose clips stay together when a split is drawn.
        split_seed: The random seed of the splits that are drawn.
        classes: The class names, in the order of the model's outputs. By default those of the training clips.
        rate: The features cover frequencies up to half of this. By default the lowest sample rate, at most 32000.
        mels: Mel bands. By default 64, or 32 at a rate below 16000.
        seconds: The length of the model's input. By default enough for 99 percent of the clips, at most 10.
        mean: Subtracted from the features. By default that of the training clips.
        std: The features are divided by it. By default that of the training clips.
        cache: The folder for features. By default onward in XDG_CACHE_HOME or ~/.cache.
        workers: Processes that load batches.
        save_every: The interval between checkpoints; by default as short as is cheap. A new best is saved too.
        device: auto, cpu, cuda or mps.
        capture: Replay the training step as a CUDA graph, which spares the host the launch of each kernel.
    """
    require_positive(epochs=epochs, lr=lr, batch_size=batch_size, width=width, rate=rate, mels=mels, std=std)
    require_positive(seconds=seconds, val_share=val_share, test_share=test_share)
    require_not_negative(mixup=mixup, shift=shift, prune=prune, workers=workers)
    require_below_one(prune=prune, **{"val_share + test_share": val_share + test_share})
    if classes is not None and len(set(classes)) < len(classes):
        raise UsageError(f"classes names a class twice: {classes}")
    if fold is not None and official_splits is False:
        raise UsageError("fold chooses among the official splits, but official_splits is false; set fold to null")
    if model is None and model_args:
        raise UsageError("model_args are for a model of your own; set model to its class path too")
    build = _imported(model) if model else functools.partial(ResidualCNN, width=width, receptive_field=receptive_field)

    data, test_data = Path(data), test_data and Path(test_data)
    layout = Layout(Columns(path_column, label_column), audio_dir and Path(audio_dir), official_splits, fold)
    corpus = Corpus(cache and Path(cache), separators, classes, multi_label, rate, mels, seconds, mean, std, layout)
    shares = {"val": val_share} if test_data else {"test": test_share, "val": val_share}
    splits = _Splits(corpus, data, Splitting(shares, group, split_seed), test_data)
    if (encoding := corpus.encoding()) is None:
        _, encoding, layout, _ = splits.read()
    corpus = replace(corpus, **asdict(encoding), layout=layout)
    features = FeatureCache(corpus.cache, encoding.rate, encoding.mels)

    size = batch_size or min(32, max(4, len(_of_split(splits.read().clips, "train")) // 25))

    def clips_of(split: str) -> list[Clip]:
        return splits.clips_of(split, trainer, corpus)

    def batches(clips: list[Clip], *, training: bool = False) -> DataLoader[Any]:
        dataset = Spectrograms(clips, encoding, features, shift if training else None)
        order: dict[str, Any] = {"batch_size": size, "shuffle": training}
        if training and stratified:
            order = {"batch_sampler": onward.StratifiedBatches([clip.labels for clip in clips], size)}
        return DataLoader(dataset, collate_fn=dataset.collate, num_workers=workers, **order)

    torch.manual_seed(seed)
    network = _built(build, len(encoding.classes), model_args or {})
    judge = _Judge(encoding, onward.Mixup(mixup) if mixup else None)
    hooks: list[onward.Hook] = [onward.Prune(prune, "10 %", "60 %")] if prune else []
    decay = onward.Cosine(start="15 %", final=0.01)
    if swa:  # averaging needs weights that still move
        decay = onward.Cosine("70 %", start="15 %", final=0.3)
        hooks.append(onward.SWA("70 %", refresh_batch_norm=True))
    optimizer = torch.optim.AdamW(network.parameters(), lr, weight_decay=0.05)
    test_metrics = {"macro_f1": macro_f1, "tables": lambda *output: tables(encoding.classes, clips_of("test"), *output)}
    trainer = Trainer(
        network,
        Objective(judge.review, optimizer, schedule=onward.Warmup("15 %", 0.04) * decay),
        lambda: batches(clips_of("train"), training=True),
        until=f"{epochs} epochs",
        validate=Validate(
            lambda: batches(clips_of("val")), monitor="swa/loss" if swa else "loss", metrics={"macro_f1": macro_f1}
        ),
        test=Validate(lambda: batches(clips_of("test")), metrics=test_metrics),
        predict=Predict(
            judge.predict,
            ids="name",
            data=lambda path: batches(corpus.unlabelled(path)),
            writer=_writer(encoding, separators),
        ),
        hooks=hooks,
        seed=seed,
        save_every=save_every,
        compute=Compute(device, capture=bool(capture)),
    )
    trainer.derived = asdict(encoding) | {"batch_size": size}
    if layout.official_splits:
        trainer.derived |= {"official_splits": True, "fold": layout.fold}
    return trainer


class _Splits:
    """Reads the data when it is first needed, and splits it as the trainer's run has."""

    def __init__(self, corpus: Corpus, data: Path, splitting: Splitting, test_data: Path | None) -> None:
        self._corpus, self._data, self._splitting, self._test_data = corpus, data, splitting, test_data
        self._found: Training | None = None
        self._kept: dict[bytes, list[Clip]] = {}  # by what the run remembers: a trainer may be fitted in another
        self._tested: dict[bytes, list[Clip]] = {}

    def read(self, *, draw: bool = True) -> Training:
        if self._found is None:
            self._found = self._corpus.training(self._data, self._splitting, self._test_data, draw=draw)
        return self._found

    def clips_of(self, split: str, trainer: Trainer, settled: Corpus) -> list[Clip]:
        """Gives a split's clips. `settled` is the corpus with all the settings that were worked out from the data."""
        stored = trainer.remembered.get("splits", b"")
        if split == "test" and self._test_data is not None:
            if stored not in self._tested:
                clips = settled.testing(self._test_data)
                self._tested = {stored: Sides.from_bytes(stored).unseen(clips, self._test_data) if stored else clips}
            return self._tested[stored]
        found = self.read(draw=not stored)
        if split == "test" and split in found.given and not stored:  # which no draw has a say in
            return _of_split(found.clips, split)
        if stored not in self._kept:
            if stored:
                sides = Sides.from_bytes(stored)
                clips = sides.keep(found, self._splitting, self._data)
            else:
                self._refuse_other_draw(found, trainer.remembered.fingerprints)
                sides, clips = Sides.of(found.clips, self._splitting), found.clips
            trainer.remembered["splits"] = stored = sides.to_bytes()
            self._kept = {stored: clips}
        return _of_split(self._kept[stored], split)

    def _refuse_other_draw(self, found: Training, recorded: frozenset[str]) -> None:
        """Refuses a run that has not stored its splits, unless the same clips train and validate again."""
        if not recorded or found.given >= self._splitting.shares.keys():
            return
        if not recorded >= {fingerprint_of(_of_split(found.clips, split)) for split in ("train", "val")}:
            raise UsageError(
                f"this run has not stored its splits, and {self._data} no longer gives the same ones (or those "
                "parted copies of a clip), so clips that it has trained on would be held out; "
                f"put the data and the settings back as they were, or {NEW_RUN}"
            )


def _of_split(clips: list[Clip], split: str) -> list[Clip]:
    return [clip for clip in clips if clip.split == split]


class _Judge:
    """A ready review, run over each clip's windows."""

    def __init__(self, encoding: Encoding, mixup: onward.Mixup | None) -> None:
        task = onward.MultiLabel if encoding.multi_label else onward.MultiClass
        self._task = task(mixup=mixup, inputs="windows", targets="target")
        self._encoding = encoding

    def review(self, model: nn.Module, batch: dict[str, Any], ctx: Context) -> Review:
        review = self._task(OverWindows(model, self._encoding), batch, ctx)
        review.output = (*review.output, batch["index"])
        return review

    def predict(self, model: nn.Module, batch: dict[str, Any], ctx: Context) -> Review:
        return self._task.predict(OverWindows(model, self._encoding), batch, ctx)


def _writer(encoding: Encoding, separators: str) -> Any:
    if not encoding.multi_label:
        return onward.ClassTable(encoding.classes, id_column="path")
    separator = separators[:1] or ";"
    return onward.LabelSetTable(encoding.classes, threshold=THRESHOLD, separator=separator, id_column="path")


def _imported(class_path: str) -> Any:
    is_here = PathFinder.find_spec(re.split("[.:]", class_path)[0], [os.getcwd()])
    if is_here and not {"", os.getcwd()} & set(sys.path):
        sys.path.insert(0, os.getcwd())  # as for a recipe of the user's
    try:
        found = pkgutil.resolve_name(class_path)
    except (ImportError, AttributeError, ValueError) as error:
        raise UsageError(f"cannot import the model {class_path!r}: {error}; write package.module:Class") from None
    if not callable(found):
        raise UsageError(f"the model {class_path!r} is not a class or a function; write package.module:Class")
    return found


def _built(build: Any, classes: int, arguments: dict[str, Any]) -> nn.Module:
    try:
        (signature := inspect.signature(build)).bind(classes, **arguments)
    except TypeError as error:
        raise UsageError(f"the model is built as Class({classes}, **model_args), which fails: {error}") from None
    for name, parameter in signature.parameters.items():
        is_flag = isinstance(parameter.default, bool) or parameter.annotation in (bool, bool | None, "bool")
        if is_flag and (word := str(arguments.get(name)).lower()) in TRUTH:
            arguments = arguments | {name: TRUTH[word]}
    network = build(classes, **arguments)
    if not isinstance(network, nn.Module):
        raise UsageError(f"the model must be a torch.nn.Module, not of type {type(network).__name__}")
    return network
