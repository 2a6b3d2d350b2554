"""`onward.replay`."""

import os

from onward.base.errors import UsageError, whole_number
from onward.loop.trainer import Trainer
from onward.runs.locate import open_run
from onward.runs.outputs import Output
from onward.tools.replay.result import Replay, write_folder
from onward.tools.replay.walking import plan_replay, walk


def replay(
    run_dir: str | os.PathLike[str],
    step: int,
    *,
    trainer: Trainer | None = None,
    out: str | os.PathLike[str] | None = None,
    debug: bool = False,
    inexact: bool = False,
    overwrite: bool = False,
    trust_code: bool = False,
) -> Replay:
    """Rebuilds the weights, optimizer state and batches from just before a step, as to debug a loss spike or a NaN.

    The run and the trainer stay as they are.

    Args:
        run_dir: The run folder. The run may be in progress.
        step: The update, as in "loss is not finite at step 53". The first is 1.
        trainer: A script's own trainer. By default the recipe that the folder names is imported and called.
        out: A folder to write them to.
        debug: Take that step under anomaly detection, and find where its first non-finite value comes from.
        inexact: Warn, rather than fail, where the replay differs from the run's log.
        overwrite: Replace what is there, although onward has not written it for this run.
        trust_code: Import the code that the folder names, although you have not trained with it on this machine.

    Example:
        >>> result = trainer.fit("runs/first")
        >>> before = onward.replay("runs/first", 7, trainer=trainer)
        >>> torch.equal(before.batches[0][0], batches[1][0])  # the second batch of the second epoch
        True
    """
    from onward.tools.restore import rebuilt  # jsonargparse is of no use to a training script

    run = os.fspath(run_dir)
    stored = open_run(run)
    folder = None if out is None else Output(out, [stored.info()], overwrite=overwrite)
    if folder is not None and folder.path.is_file():
        raise UsageError(f"{os.fspath(out or '')} is a file; name a folder to write to")
    info, route = plan_replay(stored, whole_number("the step", step))
    instead = f"in its script, call onward.replay({run!r}, {step}, trainer=trainer)"
    trainer = trainer or rebuilt(run, instead=instead, trust_code=trust_code)[0]
    result = walk(trainer, stored, info, route, debug=debug, inexact=inexact)
    if folder is not None:
        write_folder(result, folder)
    return result
