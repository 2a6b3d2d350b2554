"""What each later save of a LoRA run writes, and how long it stalls training beside `torch.save` of the whole model.

    python benchmarks/frozen_saving.py [--ema] [--device cuda]

The model is distilgpt2's architecture with random weights, under peft's LoRA of rank 4 and AdamW. The bytes are those
that the process hands to the system's `write` (Linux). The stall lasts from the end of a saved step to the start of the
next. It is one pass over the frozen weights, on as many threads as torch uses.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import GPT2Config, GPT2LMHeadModel

from onward import EMA, Compute, Hook, Objective, Review, Trainer

SAVES = 9


def bytes_written():
    return int(dict(line.split(": ") for line in Path("/proc/self/io").read_text().splitlines())["wchar"])


class Meter(Hook):
    """Lets each save finish, as minutes of training would, and times torch.save in between."""

    def __init__(self, folder):
        self.folder, self.stalls, self.written, self.plain = folder, [], [], []

    def after_step(self, trainer):
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.before, self.mark = bytes_written(), time.perf_counter()

    def before_step(self, trainer):
        if not trainer.step:
            return
        self.stalls.append(time.perf_counter() - self.mark)
        while not (self.folder / "run" / "checkpoints" / f"step-{trainer.step:08d}").exists():
            time.sleep(0.05)
        self.written.append(bytes_written() - self.before)
        time.sleep(0.3)
        began = time.perf_counter()
        torch.save(trainer.model.state_dict(), self.folder / "plain.pt")
        self.plain.append(time.perf_counter() - began)
        (self.folder / "plain.pt").unlink()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ema", action="store_true", help="with an average, and an optimizer that holds the base too")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    model = get_peft_model(GPT2LMHeadModel(GPT2Config(n_layer=6)), LoraConfig(r=4, fan_in_fan_out=True))
    trained = [each for each in model.parameters() if each.requires_grad]
    optimizer = torch.optim.AdamW(model.parameters() if options.ema else trained)
    objective = Objective(lambda model, x, ctx: Review(model(x, labels=x).loss), optimizer)
    with tempfile.TemporaryDirectory() as folder:
        meter = Meter(Path(folder))
        hooks, batch = [meter, EMA()] if options.ema else [meter], torch.ones(1, 8).long()
        settings = {"until": f"{SAVES + 2} steps", "save_every": 1, "compute": Compute(options.device)}
        Trainer(model, objective, [batch], hooks=hooks, **settings).fit(Path(folder, "run"), progress=False)
    whole = sum(each.nbytes for each in model.parameters()) / 1e6
    state = (4 if options.ema else 3) * sum(each.nbytes for each in trained) / 1e6
    usual = statistics.median(meter.plain)
    ratios = [stall / usual for stall in meter.stalls[1:]]  # the first is that of an average's first copy
    print(f"the model has {whole:.0f} MB, and the trainable state {state:.2f} MB")
    print(f"each later save writes at most {max(meter.written[1:]) / 1e6:.2f} MB")
    print(f"torch.save of the model: {usual * 1e3:.0f} ms")
    print(
        f"stall on {torch.get_num_threads()} threads: {statistics.median(ratios):.3f}x (the worst {max(ratios):.3f}x)"
    )


if __name__ == "__main__":
    main()
