"""What a module finds as `self.logger` if `from_lightning` was given none: the run's own log."""

import warnings
from collections.abc import Mapping
from numbers import Real
from typing import Any

import torch

from onward.api import Audio, Histogram, Image, OnwardWarning, UsageError
from onward.integrations.lightning.logs import Results


class NotOfferedError(UsageError, AttributeError):
    """The module has read what this logger lacks. As an AttributeError, it lets `hasattr` work."""


def _not_offered(name: str) -> NotOfferedError:
    return NotOfferedError(f"from_lightning does not offer {name} by itself; give it the logger that has, as logger=")


class Experiment:
    """The common methods of TensorBoard's `SummaryWriter`, and W&B's `log`. All goes into the present step's line."""

    def __init__(self, results: Results) -> None:
        self._results = results

    def __getattr__(self, name: str) -> Any:
        raise _not_offered(f"self.logger.experiment.{name}")

    def log(self, data: Mapping[str, Any], *_: Any, **__: Any) -> None:
        for name, value in data.items():
            if isinstance(value, Real) or (isinstance(value, torch.Tensor) and value.numel() == 1):
                self.add_scalar(name, value)
            else:
                message = f"{name!r} is no number, and is left out; give from_lightning the logger that takes it"
                warnings.warn(message, OnwardWarning, stacklevel=2)

    def add_scalar(self, tag: str, scalar_value: Any, *_: Any, **__: Any) -> None:
        self._results.log("", tag, torch.as_tensor(scalar_value).detach().clone().squeeze())

    def add_scalars(self, main_tag: str, tag_scalar_dict: Mapping[str, Any], *_: Any, **__: Any) -> None:
        for tag, value in tag_scalar_dict.items():
            self.add_scalar(f"{main_tag}/{tag}", value)

    def add_image(self, tag: str, img_tensor: Any, *_: Any, dataformats: str = "CHW", **__: Any) -> None:
        axes = [dataformats.index(axis) for axis in "CHW" if axis in dataformats]
        self._results.media[tag] = Image(torch.as_tensor(img_tensor).permute(axes))

    def add_images(self, tag: str, img_tensor: Any, *_: Any, dataformats: str = "NCHW", **__: Any) -> None:
        row = torch.as_tensor(img_tensor).permute([dataformats.index(axis) for axis in "CHNW"]).flatten(2)
        self._results.media[tag] = Image(row)

    def add_audio(
        self, tag: str, snd_tensor: Any, global_step: Any = None, sample_rate: int = 44100, **__: Any
    ) -> None:
        self._results.media[tag] = Audio(snd_tensor, sample_rate)

    def add_histogram(self, tag: str, values: Any, *_: Any, **__: Any) -> None:
        self._results.media[tag] = Histogram(torch.as_tensor(values).detach().clone())

    def add_text(self, tag: str, text_string: str, *_: Any, **__: Any) -> None:
        self._results.media[tag] = text_string

    def add_figure(self, tag: str, figure: Any, *_: Any, **__: Any) -> None:
        self._results.media[tag] = figure


class DefaultLogger:
    """Has the methods of Lightning's `Logger`. By its name, a ModelCheckpoint saves in lightning/checkpoints."""

    name, version, group_separator = "lightning", "", "/"

    def __init__(self, results: Results) -> None:
        self.experiment, self.save_dir = Experiment(results), "."

    def __getattr__(self, name: str) -> Any:
        raise _not_offered(f"self.logger.{name}")

    log_dir = root_dir = property(lambda self: self.save_dir)

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        self.experiment.log(metrics)

    def log_image(self, key: str, images: list[Any], *_: Any, **__: Any) -> None:
        """Takes the arguments of `WandbLogger.log_image`, for which an array has its channels last."""
        for number, image in enumerate(images):
            tag = f"{key}/{number}" if len(images) > 1 else key
            if isinstance(image, torch.Tensor):
                self.experiment.add_image(tag, image, dataformats="CHW"[-image.ndim :])
            elif hasattr(image, "ndim"):
                self.experiment.add_image(tag, image, dataformats="HWC"[: image.ndim])
            else:
                self.experiment.log({tag: image})

    def _do_nothing(self, *_: Any, **__: Any) -> None:
        """The run has the hyperparameters among its settings already, and closes its log itself."""

    log_hyperparams = log_graph = save = finalize = after_save_checkpoint = _do_nothing
