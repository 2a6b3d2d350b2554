"""`onward.load`."""

import os
from collections.abc import Sequence

from torch import nn


def load(
    run_dir: str | os.PathLike[str],
    checkpoint: str | int | Sequence[int] | None = None,
    *,
    average: bool | str | None = None,
) -> nn.Module:
    """The model of a run that `onward train` made, with a checkpoint's weights, in eval mode.

    It imports and calls the recipe that the folder names, so load only folders that you trust.
    `load_weights` runs no code.

    Args:
        run_dir: The run folder.
        checkpoint: "best", "last" or a step. By default the best; if none was ranked, the last, with a warning.
            A list of steps, or "best-k", gives their mean.
        average: True, or a hook's name, for that checkpoint's average; False for the live weights. By default
            the live weights, unless the best was chosen by the score of an average.
    """
    from onward.tools.restore import restore  # jsonargparse is of no use to a training script

    return restore(run_dir, checkpoint, average=average).trainer.model
