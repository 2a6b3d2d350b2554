"""`onward.export`."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from onward.base.errors import UsageError, not_among
from onward.checkpoints.find import Which, find_or_warn
from onward.loop.trainer import Trainer
from onward.runs.outputs import Output
from onward.tools.export.model import export_model
from onward.tools.export.result import Export
from onward.tools.export.weights import export_ckpt, export_pretrained, export_weights
from onward.tools.sandbox import require_one_process


def export(
    run_dir: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    trainer: Any = None,
    checkpoint: Which | None = None,
    average: bool | str | None = None,
    half: bool | str = False,
    submodule: str | None = None,
    format: str | None = None,
    merge: bool = False,
    accept_changes: bool = False,
    overwrite: bool = False,
    trust_code: bool = False,
) -> Export:
    """Exports a checkpoint for inference: as safetensors, ONNX, `torch.export` or a Hugging Face folder.

    An exported model's outputs are compared with the original's. The file appears whole or not at all.

    Args:
        run_dir: The run folder.
        out: A .safetensors file for the weights, or a .pt2 (torch.export) or .onnx file for the model; a .ckpt
            file for a LightningModule's `load_from_checkpoint`; or the folder for the format "pretrained".
        trainer: For the model, a script's own trainer. By default the recipe that the folder names is imported
            and called. The weights need neither. The format "pretrained" also takes a `transformers.Trainer`.
        checkpoint: "best", "last" or a step. By default the best; if none was ranked, the last, with a warning.
            A list of steps, or "best-k", gives their mean.
        average: As in `load_weights`.
        half: True or "fp16", or "bf16", for weights in half precision.
        submodule: A dotted name, for that part of the model alone.
        format: "pretrained" writes a model of transformers, or a peft model's adapter, for `from_pretrained`. The
            model's `tokenizer`, `processor`, `feature_extractor` or `image_processor` goes with it. By default the
            file's ending decides.
        merge: With that format, write the whole model with its LoRA adapter merged in.
        accept_changes: Export although the recipe no longer builds the model that was trained.
        overwrite: Replace what is there, although onward has not written it for this run.
        trust_code: Import the code that the folder names, although you have not trained with it on this machine.

    Example:
        >>> result = trainer.fit("runs/first")
        >>> onward.export("runs/first", "model.safetensors", checkpoint="last").step
        10
    """
    from onward.tools.restore import proved  # jsonargparse is of no use to a training script

    run, out = os.fspath(run_dir), os.fspath(out)
    if format not in (None, "pretrained"):
        raise not_among("format", format, "those that no file's ending tells", ["pretrained"])
    if merge and not format:
        raise UsageError("merge is for the format pretrained")
    kind = format or export_format(out)
    if submodule and kind == ".ckpt":
        raise UsageError("a .ckpt holds the whole LightningModule; export a submodule to a .safetensors file")
    if half and kind in (".pt2", ".onnx", ".ckpt"):
        raise UsageError("half precision is for weights in a .safetensors file; a model is exported in its own dtype")
    found = find_or_warn(run, checkpoint)
    output = Output(out, [found.info], overwrite=overwrite)
    result = Export(output.path, found.saved.step, mean_of=found.steps if found.others else ())
    if kind == ".safetensors":
        export_weights(found, output, average, submodule, half)
        return result
    require_one_process("export")
    if not (isinstance(trainer, Trainer | None) or (format and hasattr(trainer, "processing_class"))):
        raise UsageError(
            f"export takes onward's Trainer, and not a {type(trainer).__name__}; one of transformers serves for the "
            "format pretrained alone"
        )
    options = f", format={format!r}" * bool(format) + ", merge=True" * merge
    instead = f"in its script, call onward.export({run!r}, {out!r}, trainer=trainer{options})"
    built = trainer or proved(run, found, instead=instead, accept_changes=accept_changes, trust_code=trust_code)[0]
    if kind == ".ckpt":
        export_ckpt(built, found, output, average)
    elif kind == "pretrained":
        export_pretrained(built, found, output, average, submodule, half=half, merge=merge, disposable=trainer is None)
    else:
        with output.staged() as partial:
            difference, shapes = export_model(built, found, partial, average, submodule)
        result = replace(result, difference=difference, shapes=shapes)
    return result


def export_format(out: str) -> str:
    """Gives the ending of the file's name, which says what to write."""
    ending = Path(out).suffix.lower()
    if ending not in (".safetensors", ".pt2", ".onnx", ".ckpt") or Path(out).expanduser().is_dir():
        raise UsageError(
            f"cannot export to {out}; name a file that ends in .safetensors, .pt2, .onnx or .ckpt, or choose the "
            "format pretrained for a folder"
        )
    return ending
