"""What preemptions cost under onward, Lightning and transformers' Trainer, and whether the result survives them.

    python benchmarks/preemption.py [--seed 0] [--faults 6] [--steps 1800]

One job (an MLP with dropout under Adam, 13 MB of state, two shuffled epochs) meets the same seeded SIGTERMs and
SIGKILLs in each trainer: each start is hit 10 to 40 s after its first step, and started again. Every trainer runs
unbroken, as its manual advises, and saving every 150 steps. A hand-written loop runs unbroken.

Each step sleeps for 0.1 s, as if it waited for an accelerator. So all jobs can run side by side on two cores.
Their start-ups take turns, and the wait for a turn is not counted.
"""

import argparse
import hashlib
import os
import random
import signal
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

STEP, BATCH, EPOCHS = 0.1, 8, 2
COMMON_INTERVAL = 150  # steps
GRACE = 30  # seconds from a SIGTERM to the SIGKILL, as under SLURM
TRAINERS = ("onward", "Lightning", "transformers")
STEPPING, RESULT = "stepping", "result"


# The job. Each function gives the trained network, or None if it was stopped on the way.


def job(steps):
    import torch
    from torch import nn

    class Network(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.Sequential(nn.Linear(1024, 1024), nn.ReLU(), nn.Dropout(0.1), nn.Linear(1024, 10))

        def forward(self, x, labels):
            print(STEPPING, flush=True)
            time.sleep(STEP)
            return {"loss": nn.functional.cross_entropy(self.layers(x), labels)}

    torch.set_num_threads(1)
    torch.manual_seed(0)
    rows = [{"x": x, "labels": x[:10].argmax()} for x in torch.randn(steps // EPOCHS * BATCH, 1024)]
    network = Network()
    return network, torch.optim.Adam(network.parameters(), 1e-4), torch.utils.data.DataLoader(rows, BATCH, shuffle=True)


def by_hand(folder, steps, interval):
    network, optimizer, loader = job(steps)
    for _ in range(EPOCHS):
        for batch in loader:
            network(**batch)["loss"].backward()
            optimizer.step()
            optimizer.zero_grad()
    return network


def in_onward(folder, steps, interval):
    import onward

    network, optimizer, loader = job(steps)
    objective = onward.Objective(lambda model, batch, ctx: onward.Review(model(**batch)["loss"]), optimizer)
    onward.Trainer(network, objective, loader, until=f"{EPOCHS} epochs", save_every=interval).fit(
        folder, progress=False
    )
    return network


def in_lightning(folder, steps, interval):
    """Saves at each epoch's end and on SIGTERM."""
    import lightning

    network, optimizer, loader = job(steps)

    class Module(lightning.LightningModule):
        def training_step(self, batch):
            return self.network(**batch)["loss"]

        def configure_optimizers(self):
            return optimizer

    module = Module()
    module.network = network
    saving = lightning.pytorch.callbacks.ModelCheckpoint(
        folder, save_last=True, save_on_exception=True, every_n_train_steps=interval
    )
    options = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False}
    lightning.Trainer(max_epochs=EPOCHS, callbacks=[saving], **options).fit(module, loader, ckpt_path="last")
    return network


def in_transformers(folder, steps, interval):
    """Saves every 500 steps and on SIGTERM."""
    import transformers

    network, optimizer, loader = job(steps)
    arguments = transformers.TrainingArguments(
        folder,
        num_train_epochs=EPOCHS,
        per_device_train_batch_size=BATCH,
        lr_scheduler_type="constant",
        max_grad_norm=0,
        enable_jit_checkpoint=True,
        use_cpu=True,
        disable_tqdm=True,
        report_to=[],
        **({"save_steps": interval} if interval else {}),
    )
    trainer = transformers.Trainer(network, arguments, train_dataset=loader.dataset, optimizers=(optimizer, None))
    trainer.train(resume_from_checkpoint=transformers.trainer_utils.get_last_checkpoint(folder))
    return network if trainer.state.global_step >= trainer.state.max_steps else None


WAYS = {"by hand": by_hand, "onward": in_onward, "Lightning": in_lightning, "transformers": in_transformers}


def attempt(way, folder, steps, interval):
    if (network := WAYS[way](folder, int(steps), int(interval) or None)) is not None:
        weights = b"".join(weight.detach().numpy().tobytes() for weight in network.parameters())
        print(RESULT, hashlib.sha256(weights).hexdigest(), flush=True)


# The scheduler.


@dataclass
class Outcome:
    seconds: float = 0.0
    hits: int = 0
    weights: str | None = None


def run(way, steps, interval, faults, turn):
    outcome, environment = Outcome(), os.environ | {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as errors:
        command = [sys.executable, __file__, "--attempt", way, folder, str(steps), str(interval or 0)]
        for fault in [*faults, None]:
            with turn:
                began = time.monotonic()
                child = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors, text=True, env=environment)
                stepped = any(line.startswith(STEPPING) for line in child.stdout)
            signals = [fault, (fault[0] + GRACE, signal.SIGKILL)] if fault else []
            timers = [threading.Timer(delay, child.send_signal, [number]) for delay, number in signals]
            for timer in timers:
                timer.start()
            results = [line.split()[1] for line in child.stdout if line.startswith(RESULT)]
            child.wait()
            outcome.seconds += time.monotonic() - began
            for timer in timers:
                timer.cancel()
            if results:
                outcome.weights = results[0]
                break
            if not (stepped and fault):
                errors.seek(0)
                print(f"{way} could not go on:\n{errors.read()[-1000:]}", file=sys.stderr)
                break
            outcome.hits += 1
    return outcome


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--faults", type=int, default=6)
    parser.add_argument("--steps", type=int, default=1800)
    parser.add_argument("--attempt", nargs=4, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.attempt:
        attempt(*arguments.attempt)
        return

    draw, turn = random.Random(arguments.seed), threading.Lock()
    faults = [(draw.uniform(10, 40), (signal.SIGTERM, signal.SIGKILL)[n % 2]) for n in range(arguments.faults)]
    print("faults:", ", ".join(f"{number.name} after {delay:.0f} s" for delay, number in faults))
    setups = {"as advised": None, f"every {COMMON_INTERVAL} steps": COMMON_INTERVAL}
    with ThreadPoolExecutor(10) as pool:
        unbroken = {way: pool.submit(run, way, arguments.steps, None, [], turn) for way in WAYS}
        broken = {
            (setup, way): pool.submit(run, way, arguments.steps, interval, faults, turn)
            for setup, interval in setups.items()
            for way in TRAINERS
        }
    print("unbroken:", ", ".join(f"{way} {future.result().seconds:.0f} s" for way, future in unbroken.items()))
    for setup in setups:
        lost = {}
        for way in TRAINERS:
            outcome, whole = broken[setup, way].result(), unbroken[way].result()
            if outcome.weights is None:
                print(f"{setup}: {way} did not finish")
                continue
            lost[way] = (outcome.seconds - whole.seconds) / max(1, outcome.hits)
            print(
                f"{setup}: {way} took {outcome.seconds:.0f} s and lost {lost[way]:.1f} s to each of {outcome.hits} "
                f"preemptions; its weights {'are' if outcome.weights == whole.weights else 'are NOT'} the unbroken ones"
            )
        if (own := lost.pop("onward", None)) is not None and lost:
            print(f"{setup}: onward lost {own / min(lost.values()):.2f}x of the better peer's time (target 0.5x)")


if __name__ == "__main__":
    main()
