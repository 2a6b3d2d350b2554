"""`onward.load`."""

import os
from collections.abc import Sequence

from torch import nn


def load(
    run_dir: str | os.PathLike[str],
    checkpoint: str | int | Sequence[int] | None = None,
    *,
    average: bool | str | None = None,
    accept_changes: bool = False,
    trust_code: bool = False,
) -> nn.Module:
    """Returns the model of a run that `onward train` made, with a checkpoint's weights, in eval mode.

    It imports and calls the recipe that the folder names, if that is built in or you have trained with it on this
    machine. `load_weights` runs no code.

    Args:
        run_dir: The run folder.
        checkpoint: "best", "last" or a step. By default the best; if none was ranked, the last, with a warning.
            A list of steps, or "best-k", gives their mean.
        average: As in `load_weights`.
        accept_changes: Load it although the recipe no longer builds the model that was trained.
        trust_code: Import the code that the folder names, although you have not trained with it on this machine.
    """
    from onward.tools.restore import restore  # jsonargparse is of no use to a training script

    return restore(
        run_dir, checkpoint, average=average, accept_changes=accept_changes, trust_code=trust_code
    ).trainer.model
