"""The probes, logged with a run. Neither touches the training or metrics.jsonl."""

import re
from dataclasses import asdict
from typing import Any

import numpy as np

from onward.base.durations import Duration, interval
from onward.base.media import Image
from onward.base.seeding import preserved_randomness
from onward.loop.hook import Hook
from onward.loop.trainer import Trainer, handle_of
from onward.runs.atomic import atomically, writing
from onward.runs.events import Window
from onward.runs.layout import RECEPTIVE_FIELDS
from onward.tools.probes import draw, latency, pixels_of, receptive_field


class ReceptiveField(Hook):
    """Logs a picture of `receptive_field`, and keeps the newest as RUN/receptive_field/LAYER.npy and .png.

    Args:
        inputs: A batch of typical inputs, or a function that builds one.
        layer: The dotted name of a submodule. By default the whole model.
        every: When to measure.
        **options: `channel_dim` and `call`, as in `receptive_field`.
    """

    shardable = False

    def __init__(self, inputs: Any, layer: str = "", *, every: str | Duration = "1 epoch", **options: Any) -> None:
        self.inputs, self.layer, self.options = inputs, layer, options
        self.every = interval(every, "ReceptiveField's every")

    def start(self, trainer: Trainer) -> None:
        self._batch = _built(self.inputs)
        self._measure(trainer)  # so that a wrong layer is refused before the first step

    def after_step(self, trainer: Trainer) -> None:
        if not self.every.due(trainer.clock):
            return
        run, field, name = handle_of(trainer), self._measure(trainer), self.layer or "model"
        picture = {f"receptive_field/{name}": Image(pixels_of(field))}
        run.write_media(picture)
        if run.folder is not None:
            path = run.folder / RECEPTIVE_FIELDS / (re.sub(r"[^\w.-]", "_", name) + ".png")
            draw(field, path)
            with writing(path.with_suffix(".npy")), atomically(path.with_suffix(".npy")) as partial:
                np.save(partial, field)

    def _measure(self, trainer: Trainer) -> np.ndarray:
        return receptive_field(trainer.model, self._batch, self.layer, **self.options)


class Latency(Hook):
    """Measures the inference latency at each start of the run, as `latency` does, and writes it to timings.jsonl.

    Args:
        inputs: One batch of inputs, or a function that builds one.
        every: When to measure again. By default never, as speed hardly depends on the weights.
        **options: As in `latency`. The precision is by default the run's.
    """

    shardable = False

    def __init__(self, inputs: Any, *, every: str | Duration | None = None, **options: Any) -> None:
        self.inputs, self.options = inputs, options
        self.every = None if every is None else interval(every, "Latency's every")

    def start(self, trainer: Trainer) -> None:
        self._batch = _built(self.inputs)
        self._measure(trainer)

    def after_step(self, trainer: Trainer) -> None:
        if self.every is not None and self.every.due(trainer.clock):
            self._measure(trainer)

    def _measure(self, trainer: Trainer) -> None:
        options: dict[str, Any] = {"precision": trainer.compute.precision} | self.options
        timing = latency(trainer.model, self._batch, **options)
        values = {f"{self.name}/{key}": float(f"{value:.5g}") for key, value in asdict(timing).items()}
        handle_of(trainer).write_timing(Window(step=trainer.step, figures=values))


def _built(inputs: Any) -> Any:
    with preserved_randomness():  # a later hook's start must draw what it would without this one
        return inputs() if callable(inputs) else inputs
