"""`onward export`, and `onward.export`."""

from __future__ import annotations

import os
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING

from onward.cli.flags import CommandParser, option, output_path
from onward.core.errors import UsageError

if TYPE_CHECKING:
    from onward.loop.trainer import Trainer
    from onward.tools.export import Export


def main(arguments: list[str]) -> int:
    parser = CommandParser(
        "export",
        "RUN [--out FILE] [--checkpoint WHICH] [--average [NAME]] [--half [bf16]] [--submodule NAME] ...",
        "Writes a checkpoint's weights, or its model with the outputs verified. Other flags override the recipe's "
        "settings, such as the place of its data. The run folder is only read.",
    )
    parser.add_argument("run", nargs="?", metavar="RUN", help="the run folder")
    parser.add_argument(
        "--out",
        "--output",
        metavar="FILE",
        help=".safetensors for the weights; .pt2 (torch.export) or .onnx for the model (default: the run's name "
        "with .safetensors, here)",
    )
    parser.add_checkpoint_options()
    parser.add_argument("--half", nargs="?", const=True, metavar="bf16", help="weights in fp16, or in bf16")
    parser.add_argument("--submodule", metavar="NAME", help="only this part of the model, such as generator")
    options, flags = parser.split(arguments)
    if options.help:
        return parser.show_help()
    if options.run is None:
        parser.error("name a run folder, before the options")
    out = f"{Path(options.run).resolve().name}.safetensors" if options.out is None else options.out
    if flags and _ending(out) == ".safetensors":
        parser.error(f"{option(flags[0][0])} is no option for exporting weights")

    from onward.cli.restore import rebuilt  # it imports torch

    with redirect_stdout(sys.stderr):  # what a recipe prints
        result = export(
            options.run,
            out,
            trainer=rebuilt(options.run, flags)[0] if flags else None,
            checkpoint=options.checkpoint,
            average=options.average,
            half=options.half or False,
            submodule=options.submodule,
        )
    print(result)
    return 0


def export(
    run_dir: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    trainer: Trainer | None = None,
    checkpoint: str | int | None = None,
    average: bool | str | None = None,
    half: bool | str = False,
    submodule: str | None = None,
) -> Export:
    """Writes a checkpoint's weights, or its model with the outputs verified. The file appears whole or not at all.

    Args:
        run_dir: The run folder.
        out: A .safetensors file for the weights, or a .pt2 (torch.export) or .onnx file for the model.
        trainer: For the model, a script's own trainer. By default the recipe that the folder names is imported
            and called. The weights need neither.
        checkpoint: "best", "last" or a step. By default the best; if none was ranked, the last, with a warning.
        average: As in `load_weights`.
        half: True or "fp16", or "bf16", for weights in half precision.
        submodule: A dotted name, for that part of the model alone.
    """
    from onward.cli.restore import rebuilt
    from onward.store.weights import named_or_best
    from onward.tools.export import export_model, export_weights

    run, out = os.fspath(run_dir), os.fspath(out)
    path, is_model = output_path(out, run), _ending(out) != ".safetensors"
    if is_model and half:
        raise UsageError("half precision is for weights in a .safetensors file; a model is exported in its own dtype")
    which = named_or_best(run, checkpoint)
    if not is_model:
        return export_weights(run, path, which, average, submodule, half)
    trainer = (
        trainer or rebuilt(run, instead=f"in its script, call onward.export({run!r}, {out!r}, trainer=trainer)")[0]
    )
    return export_model(trainer, run, path, which, average, submodule)


def _ending(out: str) -> str:
    ending = Path(out).suffix.lower()
    if ending not in (".safetensors", ".pt2", ".onnx") or Path(out).expanduser().is_dir():
        raise UsageError(f"cannot export to {out}; name a file that ends in .safetensors, .pt2 or .onnx")
    return ending
