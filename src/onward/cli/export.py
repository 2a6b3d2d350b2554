"""`onward export`."""

import sys
from contextlib import redirect_stdout
from pathlib import Path

from onward.cli.parser import CommandParser
from onward.config.names import option


def main(arguments: list[str]) -> int:
    parser = CommandParser(
        "export",
        "RUN [--out FILE] [--format pretrained [--merge]] [--checkpoint WHICH] [--average [NAME]] [--half [bf16]] ...",
        "Writes a checkpoint's weights, or its model with the outputs verified. Other flags override the recipe's "
        "settings, such as the path of its data. The run folder is only read.",
    )
    parser.add_run_argument()
    parser.add_argument(
        "--out",
        "--output",
        metavar="FILE",
        help=".safetensors for the weights; .pt2 (torch.export) or .onnx for the model; .ckpt for Lightning "
        "(default: the run's name with .safetensors, here)",
    )
    parser.add_argument(
        "--format", metavar="pretrained", help="write a Hugging Face folder: a model, or a LoRA adapter"
    )
    parser.add_argument(
        "--merge", nargs="?", const="true", help="with --format: the whole model, its LoRA adapter merged in"
    )
    parser.add_overwrite_option()
    parser.add_checkpoint_options()
    parser.add_argument("--half", nargs="?", const=True, metavar="bf16", help="weights in fp16, or in bf16")
    parser.add_argument("--submodule", metavar="NAME", help="only this part of the model, such as generator")
    options, flags = parser.split(arguments)
    if options.help:
        return parser.show_help()
    if options.run is None:
        parser.error("name a run folder, before the options")
    pretrained = options.format == "pretrained"
    if not pretrained:  # a recipe may have settings of these names
        given = {"format": options.format, "merge": options.merge}
        flags = [*flags, *((name, text) for name, text in given.items() if text is not None)]
    elif options.merge not in (None, "true", "false"):
        parser.error(f"--merge takes no value, but got {options.merge!r}")
    ending = "-pretrained" if pretrained else ".safetensors"
    out = Path(options.run).resolve().name + ending if options.out is None else options.out

    # These import torch, which the help and the complaints above need not wait for.
    from onward.checkpoints.find import find_checkpoint
    from onward.tools.export.api import export, export_format
    from onward.tools.restore import proved

    if flags and not pretrained and export_format(out) == ".safetensors":
        parser.error(f"{option(flags[0][0])} is no option for exporting weights")
    with redirect_stdout(sys.stderr):  # what a recipe prints
        trainer = None
        if flags:
            found = find_checkpoint(options.run, options.checkpoint)
            trainer, _ = proved(
                options.run, found, flags, accept_changes=options.accept_changes, trust_code=options.trust_code
            )
        result = export(
            options.run,
            out,
            trainer=trainer,
            accept_changes=options.accept_changes,
            overwrite=options.overwrite,
            trust_code=options.trust_code,
            checkpoint=options.checkpoint,
            average=options.average,
            half=options.half or False,
            submodule=options.submodule,
            format="pretrained" if pretrained else None,
            merge=pretrained and options.merge == "true",
        )
    print(result)
    return 0
