"""What a replay gives, and its files."""

from dataclasses import dataclass, field
from typing import Any

import torch

from onward.checkpoints.weights_file import fits_safetensors, write_file
from onward.core.failure import storable
from onward.runs.formats import to_json
from onward.runs.outputs import Output


@dataclass
class Replay:
    """`replay` returns this state of a run just before one step, on the CPU. Print it for a summary.

    Attributes:
        step: The update that comes next; the first is 1.
        start: The step of the checkpoint that the replay began at.
        weights: The model's state dict.
        optimizers: Each optimizer's state dict, with this step's learning rates, under "optimizer" if there is one.
        batches: The step's batches, as the data gave them.
        carry: What each objective's last review passed on, where this step goes on with a sequence.
        confirmed: The steps whose logged lines came out the same again.
        difference: With `inexact`, the first logged value that did not.
        cause: With `debug`, where the first non-finite value came from, if there was one.
    """

    step: int
    start: int
    weights: dict[str, Any] = field(default_factory=dict, repr=False)
    optimizers: dict[str, Any] = field(default_factory=dict, repr=False)
    batches: list[Any] = field(default_factory=list, repr=False)
    carry: dict[str, Any] = field(default_factory=dict, repr=False)
    confirmed: list[int] = field(default_factory=list, repr=False)
    difference: str | None = None
    cause: str | None = None

    def __str__(self) -> str:
        way = "the run logged nothing on the way that could confirm it"
        if self.difference:
            way = f"it is not exact: {self.difference}"
        elif self.confirmed:
            way = f"the logged lines are the same up to step {self.confirmed[-1]}"
        text = f"rebuilt the state before step {self.step} from the checkpoint of step {self.start}; {way}"
        return f"{text}\n{self.cause}" if self.cause else text


def write_folder(result: Replay, out: Output) -> None:
    """Writes the result's files into a folder that appears whole or not at all."""
    with out.staged() as folder:
        folder.mkdir()
        if all(map(fits_safetensors, result.weights.values())):
            write_file(result.weights, folder / "model.safetensors")
        else:
            with (folder / "model.pt").open("wb") as file:
                torch.save(result.weights, file)
        for name in ("optimizers", "batches", "carry"):
            with (folder / f"{name}.pt").open("wb") as file:
                torch.save(storable(getattr(result, name)), file)
        facts = {name: getattr(result, name) for name in ("step", "start", "confirmed", "difference", "cause")}
        (folder / "replay.json").write_text(to_json(facts), encoding="utf-8")
