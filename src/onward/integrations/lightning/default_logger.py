"""What a module finds as `self.logger` if `from_lightning` was given none: the run's own log."""

from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np
import PIL.Image
import torch
from torch import Tensor

from onward.api import Audio, Histogram, Image, Table, UsageError
from onward.integrations.lightning.logs import Results

# The run's log has nothing in their place, or they no longer hold what they were made of.
WANDB_ONLY = frozenset({"Audio", "Histogram", "Html", "Molecule", "Object3D", "Plotly", "Video", "plot"})


class NotOfferedError(UsageError, AttributeError):
    """The module has read what this logger lacks. As an AttributeError, it lets `hasattr` work."""


def _not_offered(name: str) -> NotOfferedError:
    return NotOfferedError(f"from_lightning does not offer {name} by itself; give it the logger that has, as logger=")


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) or getattr(value, "ndim", None) == 0


def _copy(values: Any) -> Tensor:
    return values.detach().clone() if isinstance(values, Tensor) else torch.from_numpy(np.array(values))


class Experiment:
    """The common methods of TensorBoard's `SummaryWriter`, and W&B's `log`. All goes into the present step's line."""

    def __init__(self, results: Results) -> None:
        self._results = results

    def __getattr__(self, name: str) -> Any:
        raise _not_offered(f"self.logger.experiment.{name}")

    def log(self, data: Mapping[str, Any], *_: Any, **__: Any) -> None:
        for name, value in data.items():
            self._add(str(name), value)

    def _add(self, name: str, value: Any) -> None:
        """Reads a value as W&B does, to which several numbers are a histogram."""
        of_wandb = getattr(value, "_log_type", None)
        if isinstance(value, np.ndarray) and value.dtype.kind not in "biuf":
            value = value.tolist()
        if (is_list := isinstance(value, list | tuple)) and all(map(_is_number, value)):
            value, is_list = np.array(list(map(float, value))), False
        if isinstance(value, Real | np.bool_ | np.ndarray | Tensor):
            (self.add_scalar if _copy(value).numel() == 1 else self.add_histogram)(name, value)
        elif is_list or isinstance(value, Mapping):
            for key, item in enumerate(value) if is_list else value.items():
                self._add(f"{name}/{key}", item)
        elif isinstance(value, str | Audio | Histogram | Image | Table) or hasattr(value, "savefig"):
            self._results.media[name] = value
        elif isinstance(picture := value.image if of_wandb == "image-file" else value, PIL.Image.Image):
            self.add_image(name, picture.convert("RGBA" if "A" in picture.mode else "RGB"), dataformats="HWC")
        elif of_wandb == "table" and not any(hasattr(cell, "_log_type") for row in value.data for cell in row):
            self._results.media[name] = Table(list(value.columns), list(value.data))
        elif of_wandb or " at 0x" in str(value):
            raise _not_offered(f"a place for the {type(value).__name__} {name!r}")
        elif value is not None:
            self._results.media[name] = str(value)  # as in Lightning's CSVLogger

    def add_scalar(self, tag: str, scalar_value: Any, *_: Any, **__: Any) -> None:
        self._results.log("", tag, torch.as_tensor(scalar_value).detach().clone().squeeze())

    def add_scalars(self, main_tag: str, tag_scalar_dict: Mapping[str, Any], *_: Any, **__: Any) -> None:
        for tag, value in tag_scalar_dict.items():
            self.add_scalar(f"{main_tag}/{tag}", value)

    def add_image(self, tag: str, img_tensor: Any, *_: Any, dataformats: str = "CHW", **__: Any) -> None:
        axes = [dataformats.index(axis) for axis in "CHW" if axis in dataformats]
        self._results.media[tag] = Image(_copy(img_tensor).permute(axes))

    def add_images(self, tag: str, img_tensor: Any, *_: Any, dataformats: str = "NCHW", **__: Any) -> None:
        row = _copy(img_tensor).permute([dataformats.index(axis) for axis in "CHNW"]).flatten(2)
        self._results.media[tag] = Image(row)

    def add_audio(
        self, tag: str, snd_tensor: Any, global_step: Any = None, sample_rate: int = 44100, **__: Any
    ) -> None:
        self._results.media[tag] = Audio(snd_tensor, sample_rate)

    def add_histogram(self, tag: str, values: Any, *_: Any, **__: Any) -> None:
        self._results.media[tag] = Histogram(_copy(values))

    def add_text(self, tag: str, text_string: str, *_: Any, **__: Any) -> None:
        self._results.media[tag] = text_string

    def add_figure(self, tag: str, figure: Any, *_: Any, **__: Any) -> None:
        self._add(tag, figure)


class DefaultLogger:
    """Has the methods of Lightning's `Logger`. Its `name` makes a ModelCheckpoint save in lightning/checkpoints."""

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
