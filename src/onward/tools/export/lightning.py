"""Exports a checkpoint of a LightningModule as the .ckpt that `load_from_checkpoint` reads."""

import torch

from onward.base.errors import UsageError
from onward.checkpoints.codec import Placement
from onward.checkpoints.find import Found
from onward.checkpoints.tensor_files import read_part
from onward.loop.load import at_checkpoint
from onward.loop.trainer import Trainer
from onward.runs.layout import HOOKS
from onward.runs.outputs import Output
from onward.tools.export.result import Export
from onward.tools.sandbox import require_one_process


def export_ckpt(trainer: Trainer, found: Found, output: Output, average: bool | str | None) -> Export:
    """Writes what the adapter's hook makes of the weights and of its own stored state. The trainer stays as it was."""
    require_one_process("export")
    hook = next((hook for hook in trainer.hooks if hasattr(hook, "_as_ckpt")), None)
    if hook is None or hook.name not in found.saved.hooks_with_state:
        raise UsageError("a .ckpt is for a run of from_lightning, and this is none; export to a .safetensors file")
    stored = read_part(found.saved, HOOKS, Placement())[hook.name]
    with at_checkpoint(trainer, found, average) as clock, output.staged() as partial:
        torch.save(hook._as_ckpt(stored), partial)
    return Export(output.path, clock.step)
