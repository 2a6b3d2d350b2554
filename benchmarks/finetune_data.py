"""What the finetune recipe's data costs: the time to the first step, long chats, and memory.

    python benchmarks/finetune_data.py DATA [--rows 100000] [--only start long memory] [--cpu-time]

DATA holds tinyshakespeare.txt, from which the chats are cut. The tokenizer and its template are those of --tokenizer,
on a model of one small layer. Each start has a process of its own, and counts what it takes beyond one with 20 chats,
which loads the same model. The validation before the first step is left out. Memory is measured on short chats, so
that a million take a few minutes; --memory-words 25 50 gives them the size of the others.
"""

import argparse
import json
import multiprocessing
import os
import queue
import random
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path

import transformers
from transformers import LlamaForCausalLM

import onward
from onward.recipes.finetune import finetune


def chats(options, count, turns=1, words=(25, 50)):
    text, draw = (options.data / "tinyshakespeare.txt").read_text().split(), random.Random(0)
    for _ in range(count):
        sizes = [(role, size) for _ in range(turns) for role, size in zip(("user", "assistant"), words, strict=True)]
        starts = [draw.randrange(len(text) - size) for _, size in sizes]
        yield [
            {"role": role, "content": " ".join(text[start : start + size])}
            for (role, size), start in zip(sizes, starts, strict=True)
        ]


def written(path, conversations):
    with path.open("w") as file:
        file.writelines(json.dumps({"messages": messages}) + "\n" for messages in conversations)
    return path


def clock(options):
    return time.process_time() if options.cpu_time else time.perf_counter()


def save_model(folder, options):
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.tokenizer)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), max_position_embeddings=8192, **sizes)
    config.eos_token_id = tokenizer.eos_token_id
    LlamaForCausalLM(config).save_pretrained(folder / "model")
    tokenizer.save_pretrained(folder / "model")


def one_pass(folder, data, options):
    """Gives the seconds of one batched `apply_chat_template`, with the chats in memory already."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "model")
    conversations = [json.loads(line)["messages"] for line in data.read_text().splitlines()]
    tokenizer.apply_chat_template(conversations[:2])
    began = clock(options)
    tokenizer.apply_chat_template(conversations)
    return clock(options) - began


class PreemptedError(Exception):
    pass


def to_first_step(folder, data, options, resumes):
    """Gives the seconds and the peak MiB. A small run comes first, and pays for all that is imported on the way."""

    def seconds(path, run_dir):
        began, steps = clock(options), queue.SimpleQueue()

        class Preempt(onward.Hook):
            def before_step(self, trainer):
                steps.put(clock(options))
                if steps.qsize() == 2:
                    raise PreemptedError

        trainer = finetune(folder / "model", path, batch_size=1, save_every="1 step", device="cpu")
        trainer.validate = None  # the rows are still held out, but scoring them is the model's time
        trainer.hooks.append(Preempt())
        with suppress(PreemptedError):
            trainer.fit(run_dir, progress=False)
        return steps.get() - began

    sys.stderr = open(os.devnull, "w")  # noqa: SIM115
    small = [seconds(folder / "small.jsonl", tempfile.mkdtemp(dir=folder)) for _ in range(2)]
    if resumes != any((folder / data.stem).glob("checkpoints/step-*")):
        raise RuntimeError("the run folder is not as this measurement expects it")
    taken = seconds(data, folder / data.stem) - small[1]
    return taken, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10


def in_a_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *arguments).result()


def report(name, value, target, unit, detail):
    print(f"{name:44}{value:8.2f}{unit:5} target {target}{unit:5} {detail}", flush=True)
    return value <= target


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--only", nargs="+", choices=["start", "long", "memory"], default=["start", "long", "memory"])
    parser.add_argument("--cpu-time", action="store_true", help="count CPU time, as on a busy machine")
    parser.add_argument(
        "--memory-words",
        type=int,
        nargs=2,
        default=(3, 5),
        help="of a question and an answer, where memory is measured",
    )
    options, met = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        os.environ["ONWARD_CACHE"] = str(folder / "cache")
        in_a_process(save_model, folder, options)
        written(folder / "small.jsonl", chats(options, 20))
        if "start" in options.only:
            data = written(folder / "chats.jsonl", chats(options, options.rows))
            template = in_a_process(one_pass, folder, data, options)
            first, again = (in_a_process(to_first_step, folder, data, options, resumes)[0] for resumes in (False, True))
            detail = f"{first:.1f} s over {template:.1f} s"
            met.append(report(f"{options.rows:,} chats, first start over one pass", first / template, 2, "x", detail))
            met.append(report(f"{options.rows:,} chats, restart", again, 3, " s", ""))
        if "long" in options.only:
            data = written(folder / "long.jsonl", chats(options, 200, turns=30))
            template = in_a_process(one_pass, folder, data, options)
            first, _ = in_a_process(to_first_step, folder, data, options, False)
            detail = f"{first:.1f} s over {template:.1f} s"
            met.append(report("200 chats of 30 turns, over one pass", first / template, 3, "x", detail))
        if "memory" in options.only:
            peaks = []
            for count in (options.rows, 10 * options.rows):
                data = written(folder / f"rows-{count}.jsonl", chats(options, count, words=options.memory_words))
                peaks.append(in_a_process(to_first_step, folder, data, options, False)[1])
            name, detail = f"peak memory, {options.rows:,} to {count:,} rows", f"{peaks[0]:.0f} to {peaks[1]:.0f} MiB"
            met.append(report(name, peaks[1] - peaks[0], 100, " MiB", detail))
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
