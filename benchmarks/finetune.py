"""The finetune recipe beside transformers' Trainer and TRL's SFT trainer, on the same batches: loss, time and memory.

    python benchmarks/finetune.py [--device cuda]    # a vocabulary of 128k, which takes the Trainer 8 GB
    python benchmarks/finetune.py DATA [--steps 20] [--only answers-lora]    # distilgpt2

DATA holds tinyshakespeare.txt. Each trainer has a process of its own, starts from the same weights with dropout off,
and saves a checkpoint at the end; onward also saves one at the start. None validates. TRL keeps its defaults, which
are bf16, activation checkpointing and a chunked loss; "onward, lean" has the flags for the first two.
It needs accelerate and trl.
"""

import argparse
import json
import multiprocessing
import os
import resource
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import islice, pairwise
from pathlib import Path

import tokenizers
import torch
import transformers
from peft import LoraConfig, get_peft_model

import onward
from onward.recipes.finetune import finetune

JOBS = {"vocabulary": 8, "text-lora": 8, "answers-lora": 8, "text-full": 0}  # the rank
LR, WORDS = 1e-4, 128_256
LEAN = {"precision": "bf16", "recompute": True}
OTHERS = ["Trainer", "TRL", "onward, lean"]
TIME, MEMORY = "median step (s)", "peak memory (MiB)"
# Of the job "vocabulary": ours, theirs, and the most that the ratios may be.
TARGETS = [
    ("onward", "Trainer", {MEMORY: 0.33, TIME: 0.70}),
    ("onward", "TRL", {MEMORY: 1, TIME: 1}),
    ("onward, lean", "TRL", {MEMORY: 1, TIME: 1}),
]


def recipe(job, folder, options, **more):
    data = folder / ("answers.jsonl" if job.startswith("answers") else "book.txt")
    sizes = {name: getattr(options, name) for name in ("steps", "batch_size", "length", "accumulate", "device")}
    return finetune(folder / "model", data, lora=JOBS[job], lr=LR, val_share=0, **sizes, **more)


def small_llama(folder, options):
    """Writes a random model with Llama 3's number of tokens, and random words for it."""
    torch.manual_seed(0)
    sizes = {
        "hidden_size": options.width,
        "intermediate_size": 3 * options.width,
        "num_hidden_layers": 4,
        "num_attention_heads": 8,
    }
    config = transformers.LlamaConfig(vocab_size=WORDS, tie_word_embeddings=True, eos_token_id=0, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(folder / "model")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{code}": code for code in range(WORDS)}, "w1"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="w0")
    tokenizer.save_pretrained(folder / "model")
    count = options.steps * options.accumulate * options.batch_size * options.length
    (folder / "book.txt").write_text(" ".join(f"w{code}" for code in torch.randint(1, WORDS, (count,)).tolist()))


def pretrained(folder, options):
    """Writes the model without dropout, and the text as a book and as answers."""
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model)
    model.config.update({name: 0.0 for name in model.config.to_dict() if name.endswith(("pdrop", "dropout"))})
    model.save_pretrained(folder / "model")
    transformers.AutoTokenizer.from_pretrained(options.model).save_pretrained(folder / "model")
    text = (options.data / "tinyshakespeare.txt").read_text()
    (folder / "book.txt").write_text(text)
    speeches = [each for each in text.split("\n\n") if 0 < len(each) < options.length]
    rows = ({"prompt": first + "\n\n", "completion": second} for first, second in pairwise(speeches))
    (folder / "answers.jsonl").write_text("\n".join(map(json.dumps, rows)))


def prepare(folder, options):
    """Writes the model, and for each job the batches that the recipe makes."""
    (pretrained if options.data else small_llama)(folder, options)
    for job in options.only:
        batches = islice(recipe(job, folder, options).data(), options.steps * options.accumulate)
        torch.save(list(batches), folder / f"{job}.pt")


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
        TIME: statistics.median(after[0] - before[0] for before, after in pairwise(marks)),
        "median step, CPU (s)": statistics.median(after[1] - before[1] for before, after in pairwise(marks)),
        "whole run (s)": end[0] - start[0],
        "whole run, CPU (s)": end[1] - start[1],
        MEMORY: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10,
    }
    if torch.cuda.is_initialized():
        figures["peak GPU memory (MiB)"] = torch.cuda.max_memory_allocated() / 2**20
    return figures, losses()


def by_onward(job, folder, options, name, settings):
    marks, results = [], []

    class Marks(onward.Hook):
        def after_step(self, trainer):
            marks.append(now())

    trainer = recipe(job, folder, options, **settings)
    trainer.data, trainer.log_every = torch.load(folder / f"{job}.pt"), 1
    trainer.hooks.append(Marks())
    return measured(
        lambda: results.append(trainer.fit(folder / f"{name}-{job}", progress=False)),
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


def by_transformers(job, folder, options, name, rates):
    import datasets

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
    batches = [unshifted(batch) for batch in torch.load(folder / f"{job}.pt")]
    kind, settings = transformers.Trainer, transformers.TrainingArguments
    if name == "TRL":
        import trl

        tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "model")
        kind = partial(trl.SFTTrainer, processing_class=tokenizer)
        settings = partial(trl.SFTConfig, dataset_kwargs={"skip_prepare_dataset": True})
        batches = [batch | {"attention_mask": torch.ones_like(batch["input_ids"])} for batch in batches]
    arguments = settings(
        str(folder / f"{name}-{job}"),
        max_steps=options.steps,
        per_device_train_batch_size=1,  # an item is a whole batch
        gradient_accumulation_steps=options.accumulate,
        train_sampling_strategy="sequential",
        logging_steps=1,
        save_steps=options.steps,
        use_cpu=options.device == "cpu",
        remove_unused_columns=False,
        disable_tqdm=True,
        report_to="none",
    )
    trainer = kind(
        model,
        arguments,
        data_collator=lambda items: batches[items[0]["number"]],
        train_dataset=datasets.Dataset.from_dict({"number": range(len(batches))}),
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


def compare(job, folder, options):
    """Prints the job's figures. Tells whether the losses agree and the targets are met."""
    results = {"onward": in_a_process(by_onward, job, folder, options, "onward", {})}
    lines = map(json.loads, (folder / f"onward-{job}/metrics.jsonl").read_text().splitlines())
    rates = [line["lr"] for line in lines if line["split"] == "train"]
    for name in options.beside:
        function, given = (by_onward, LEAN) if name.startswith("onward") else (by_transformers, rates)
        results[name] = in_a_process(function, job, folder, options, name, given)
    figures = {name: found | {"last loss": losses[-1]} for name, (found, losses) in results.items()}
    print(f"\n{job:24}", *(f"{name:>13}" for name in figures))
    for figure in figures["onward"]:
        print(f"{figure:24}", *(f"{found[figure]:13.4f}" for found in figures.values()))
    holds = True
    for name in options.beside:
        apart = max(abs(ours - theirs) for ours, theirs in zip(results["onward"][1], results[name][1], strict=True))
        holds &= apart < (1e-3 if name == "Trainer" else 2e-2)  # the others compute in bf16
        print(f"the losses of onward and {name} are at most {apart:.1e} apart")
    for ours, theirs, limits in TARGETS:
        for figure in figures["onward"] if {ours, theirs} <= figures.keys() else ():
            ratio, limit = figures[ours][figure] / figures[theirs][figure], job == "vocabulary" and limits.get(figure)
            holds &= not limit or ratio <= limit
            if figure != "last loss":
                target = f"(target {limit:.2f}x)" if limit else ""
                print(f"{f'{ours} over {theirs}':24} {figure:24}{ratio:6.2f}x", target)
    return holds


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, nargs="?")
    for name in ("--steps", "--length", "--accumulate"):
        parser.add_argument(name, type=int)
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--width", type=int, default=256, help="of the small Llama")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--only", nargs="+", choices=JOBS)
    parser.add_argument("--beside", nargs="*", choices=OTHERS)
    if parser.parse_args().data is None:
        parser.set_defaults(only=["vocabulary"], beside=OTHERS, steps=2, length=1024, accumulate=1)
    else:
        parser.set_defaults(only=list(JOBS)[1:], beside=["Trainer"], steps=20, length=128, accumulate=2)
    options = parser.parse_args()
    if options.data is None:  # importing bitsandbytes, as peft does, may ask the Hub for a kernel
        os.environ["HF_HUB_OFFLINE"] = "1"
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    with tempfile.TemporaryDirectory() as scratch:
        in_a_process(prepare, Path(scratch), options)
        verdicts = [compare(job, Path(scratch), options) for job in options.only]
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
