"""The finetune recipe beside Hugging Face's Trainer, on the same batches: the loss, the time and the peak memory.

    python benchmarks/finetune.py DATA [--steps 20] [--device cuda] [--only answers-lora]

DATA holds tinyshakespeare.txt. Each trainer has a process of its own, starts from the same weights with dropout off,
and saves a checkpoint at the end; onward also saves one at the start. Neither validates. It needs accelerate.
"""

import argparse
import json
import multiprocessing
import resource
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import islice, pairwise
from pathlib import Path

import torch
import transformers
from peft import LoraConfig, get_peft_model

import onward
from onward.recipes.finetune import finetune

JOBS = {"text-lora": 8, "answers-lora": 8, "text-full": 0}  # the rank
LR, ACCUMULATE = 1e-4, 2


def recipe(job, folder, options):
    data = folder / ("book.txt" if job.startswith("text") else "answers.jsonl")
    sizes = {"steps": options.steps, "batch_size": options.batch_size, "length": options.length}
    return finetune(
        folder / "model", data, lora=JOBS[job], lr=LR, accumulate=ACCUMULATE, device=options.device, **sizes
    )


def prepare(folder, options):
    """The model without dropout, and for each job the batches that the recipe makes."""
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model)
    model.config.update({name: 0.0 for name in model.config.to_dict() if name.endswith(("pdrop", "dropout"))})
    model.save_pretrained(folder / "model")
    transformers.AutoTokenizer.from_pretrained(options.model).save_pretrained(folder / "model")
    text = (options.data / "tinyshakespeare.txt").read_text()
    (folder / "book.txt").write_text(text)
    speeches = [each for each in text.split("\n\n") if 0 < len(each) < options.length]
    rows = ({"prompt": first + "\n\n", "completion": second} for first, second in pairwise(speeches))
    (folder / "answers.jsonl").write_text("\n".join(map(json.dumps, rows)))
    for job in options.only:
        torch.save(list(islice(recipe(job, folder, options).data(), options.steps * ACCUMULATE)), folder / f"{job}.pt")


def now():
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter(), time.process_time()


def measured(train, marks, losses):
    """`train` adds to `marks` after each step."""
    start = now()
    train()
    end = now()
    figures = {
        "median step (s)": statistics.median(after[0] - before[0] for before, after in pairwise(marks)),
        "median step, CPU (s)": statistics.median(after[1] - before[1] for before, after in pairwise(marks)),
        "whole run (s)": end[0] - start[0],
        "whole run, CPU (s)": end[1] - start[1],
        "peak memory (MiB)": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10,
    }
    if torch.cuda.is_initialized():
        figures["peak GPU memory (MiB)"] = torch.cuda.max_memory_allocated() / 2**20
    return figures, losses()


def by_onward(job, folder, options):
    marks, results = [], []

    class Marks(onward.Hook):
        def after_step(self, trainer):
            marks.append(now())

    trainer = recipe(job, folder, options)
    trainer.data, trainer.validations, trainer.log_every = torch.load(folder / f"{job}.pt"), None, 1
    trainer.hooks.append(Marks())
    return measured(
        lambda: results.append(trainer.fit(folder / f"onward-{job}", progress=False)),
        marks,
        lambda: [line["loss"] for line in results[0].history if line["split"] == "train"],
    )


def unshifted(batch):
    """Transformers shifts the labels itself, so its inputs have one more token, which none of the others sees."""
    inputs, labels = batch["input_ids"], batch["labels"]
    return {
        "input_ids": torch.nn.functional.pad(inputs, (0, 1)),
        "labels": torch.nn.functional.pad(labels, (1, 0), value=-100),
    }


def by_transformers(job, folder, options, rates):
    marks = []

    class Marks(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            marks.append(now())

    model = transformers.AutoModelForCausalLM.from_pretrained(folder / "model", dtype=torch.float32)
    if rank := JOBS[job]:
        torch.manual_seed(0)
        lora = LoraConfig(task_type="CAUSAL_LM", r=rank, lora_alpha=2 * rank, target_modules="all-linear")
        model = get_peft_model(model, lora)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1.0, weight_decay=0, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: rates[min(step, len(rates) - 1)])
    arguments = transformers.TrainingArguments(
        folder / f"transformers-{job}",
        max_steps=options.steps,
        per_device_train_batch_size=1,  # an item is a whole batch
        gradient_accumulation_steps=ACCUMULATE,
        train_sampling_strategy="sequential",
        logging_steps=1,
        save_steps=options.steps,
        use_cpu=options.device == "cpu",
        remove_unused_columns=False,
        disable_tqdm=True,
        report_to="none",
    )
    trainer = transformers.Trainer(
        model,
        arguments,
        data_collator=lambda items: items[0],
        train_dataset=[unshifted(batch) for batch in torch.load(folder / f"{job}.pt")],
        optimizers=(optimizer, schedule),
        callbacks=[Marks()],
    )
    trainer.remove_callback(transformers.PrinterCallback)
    return measured(
        trainer.train, marks, lambda: [each["loss"] for each in trainer.state.log_history if "loss" in each]
    )


def in_a_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--length", type=int, default=128)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--only", nargs="+", choices=JOBS, default=list(JOBS))
    options = parser.parse_args()
    same = True
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        in_a_process(prepare, folder, options)
        for job in options.only:
            ours, our_losses = in_a_process(by_onward, job, folder, options)
            lines = map(json.loads, (folder / f"onward-{job}/metrics.jsonl").read_text().splitlines())
            rates = [line.get("lr", line.get("lr/matrices")) for line in lines if line["split"] == "train"]
            theirs, their_losses = in_a_process(by_transformers, job, folder, options, rates)
            apart = max(abs(first - second) for first, second in zip(our_losses, their_losses, strict=True))
            same &= apart < 1e-3
            print(f"\n{job:24}{'onward':>10}{'Trainer':>10}{'ratio':>8}")
            print(f"{'last loss':24}{our_losses[-1]:10.4f}{their_losses[-1]:10.4f}   at most {apart:.1e} apart")
            for name, value in ours.items():
                print(f"{name:24}{value:10.2f}{theirs[name]:10.2f}{value / theirs[name]:8.2f}", flush=True)
    return 0 if same else 1


if __name__ == "__main__":
    sys.exit(main())
