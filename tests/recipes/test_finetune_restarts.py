"""What keeps the finetune recipe's data the same from start to start: the token cache, the date and the split."""

import datetime
import json
import multiprocessing
import os
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from transformers import AutoTokenizer, GenerationConfig

from onward import UsageError
from onward.recipes.finetune import cache, corpus, finetune
from onward.recipes.finetune.examples import Example
from onward.recipes.finetune.tokens import Encoder
from tests.support import assert_resumes_exactly, processes
from tests.support.cli import cli  # noqa: F401
from tests.support.language_models import CHAT_TEMPLATE, chat, learned, marked, write_rows

DATED = "{{ strftime_now('%d %b') }}" + CHAT_TEMPLATE


def chats(count):
    return [{"messages": chat(f"q{number}", f"a{number}")} for number in range(count)]


@pytest.fixture
def encodings(monkeypatch):
    """Grows by one whenever a set is turned into tokens."""
    calls, examples_of = [], Encoder.examples_of
    monkeypatch.setattr(Encoder, "examples_of", lambda *arguments: calls.append(1) or examples_of(*arguments))
    return calls


def test_tokens_are_made_again_only_if_what_they_depend_on_has_changed(llama, tmp_path, encodings, monkeypatch):
    model, data = shutil.copytree(llama, tmp_path / "model"), tmp_path / "rows.jsonl"
    (model / "chat_template.jinja").write_text("{{ mode }}" + DATED)
    row = {"messages": chat("q", "a"), "other": chat("r", "b")}
    settings = {"date": "2020-01-09"}

    def anew(**changes):
        settings.update(changes)
        before = len(encodings)
        (text,) = learned(model, data, **settings)
        assert len(encodings) == before + 1
        return text

    write_rows(data, [row])
    first = anew()
    assert first == "09 Jan<begin>[user]q<turn>\n[assistant]{a<turn>}"
    assert learned(model, shutil.copy(data, tmp_path / "moved.jsonl"), **settings, length=90) == [first]
    assert len(encodings) == 1
    stamp = data.stat().st_mtime_ns
    os.utime(write_rows(data, [row | {"messages": chat("q", "c")}]), ns=(stamp, stamp))
    assert anew().endswith("{c<turn>}")
    assert anew(columns={"messages": "other"}).endswith("{b<turn>}")
    assert anew(date="2020-01-10").startswith("10 Jan")
    assert anew(template_args={"mode": "<extra>"}).startswith("<extra>10 Jan")
    (model / "chat_template.jinja").write_text("{{ mode }}" + CHAT_TEMPLATE.replace("<turn>", "<begin><turn>"))
    assert anew().endswith("{b<begin><turn>}")
    GenerationConfig(eos_token_id=1).save_pretrained(model)
    assert anew().endswith("{b<begin>}")
    monkeypatch.setattr(corpus, "_CODE", corpus._CODE[1:])
    anew()
    tokenizer = AutoTokenizer.from_pretrained(model)
    tokenizer.add_tokens(["[user]"])
    tokenizer.save_pretrained(model)
    with pytest.raises(UsageError, match="has no embedding"):
        anew()


def test_a_run_resumes_exactly_whatever_has_become_of_the_cache(gpt2, tmp_path, token_cache, encodings, monkeypatch):
    data, starts = write_rows(tmp_path / "rows.jsonl", chats(12)), []

    def damage(path):
        content = bytearray(path.read_bytes())
        content[8] ^= 1
        path.write_bytes(content)

    def build():
        starts.append(len(encodings))
        if len(starts) == 3:
            damage(*token_cache.glob("*.tokens"))
        if len(starts) == 4:
            monkeypatch.setenv("ONWARD_CACHE", str(data / "no folder"))
        return finetune(gpt2, data, steps=4, batch_size=2, lr=0.01, new_tokens=1, device="cpu")

    assert_resumes_exactly(build, tmp_path, [1, 3])
    assert [*starts, len(encodings)] == [0, 1, 1, 2, 3]


def numbers(notes, killed=False):
    for line in range(3000):
        yield Example(line, line, np.arange(9, dtype=np.int32), np.arange(9) > 3)
    if killed:
        os.kill(os.getpid(), signal.SIGKILL)
    notes["whole"] = True


def test_a_killed_writer_leaves_nothing_that_is_used_or_kept(token_cache):
    writer = multiprocessing.get_context("fork").Process(
        target=cache.cached, args=("key", partial(numbers, killed=True))
    )
    writer.start()
    writer.join()
    assert writer.exitcode == -signal.SIGKILL
    assert [path.stat().st_size > 0 for path in token_cache.glob("*.partial")] == [True]
    examples, notes = cache.cached("key", numbers)
    assert (len(examples), examples[-1].tokens.tolist(), notes) == (3000, list(range(9)), {"whole": True})
    assert not list(token_cache.glob("*.partial"))


def test_of_several_writers_one_does_the_work():
    made, together = [], threading.Barrier(3)

    def start(_):
        together.wait()
        return len(cache.cached("key", lambda notes: made.append(1) or numbers(notes))[0])

    with ThreadPoolExecutor(3) as pool:
        assert (list(pool.map(start, range(3))), made) == ([3000] * 3, [1])


def test_the_files_that_were_used_longest_ago_make_room(token_cache, monkeypatch):
    in_use, _ = cache.cached("b", numbers)
    cache.cached("a", numbers)
    monkeypatch.setattr(cache, "MOST_BYTES", 2.5 * (token_cache / "a.tokens").stat().st_size)
    for age, key in enumerate("ab"):
        os.utime(token_cache / f"{key}.tokens", (age, age))
    for key in "ac":
        cache.cached(key, numbers)
    assert sorted(path.stem for path in token_cache.glob("*.tokens")) == ["a", "c"]
    assert in_use[2999].tokens.tolist() == list(range(9))


def start_around_midnight(model, folder):
    import onward.recipes.finetune.template

    rank = int(os.environ["RANK"])
    today = datetime.date(2020, 1, 9 + rank)
    onward.recipes.finetune.template.datetime = SimpleNamespace(date=SimpleNamespace(today=lambda: today))
    trainer = finetune(model, folder / "rows.jsonl", chat_template=folder / "chat.jinja", steps=1, new_tokens=1)
    trainer.fit(folder / "run", progress=False)
    (folder / f"{rank}.json").write_text(json.dumps(marked(trainer, trainer.data())[0][:6]))


def test_processes_that_start_around_midnight_take_the_day_of_the_first(llama, tmp_path):
    write_rows(tmp_path / "rows.jsonl", chats(12))
    (tmp_path / "chat.jinja").write_text(DATED)
    assert processes.run_ranks(2, start_around_midnight, llama, tmp_path, inherit=True) == [0, 0]
    assert [json.loads(Path(tmp_path, f"{rank}.json").read_text()) for rank in range(2)] == ["09 Jan"] * 2


def test_an_export_has_the_template_that_was_trained_with(cli, llama):  # noqa: F811
    shutil.copytree(llama, "model")
    flags = ["--model", "model", "--data", write_rows(Path("rows.jsonl"), chats(4)), "--val-share", 0]
    assert cli("train", "finetune", *flags, "--save-every", 5, "--run-dir", "run").status == 0
    edited = CHAT_TEMPLATE.replace("<turn>", "<end>")
    for path in ("model/chat_template.jinja", "other.jinja"):
        Path(path).write_text(edited)
    for out, more, template, stops in (("a", [], CHAT_TEMPLATE, [0, 2]), ("b", ["other.jinja"], edited, [0])):
        more = [f"--chat-template={path}" for path in more]
        assert cli("export", "run", "--format", "pretrained", "--checkpoint", "last", "--out", out, *more).status == 0
        assert AutoTokenizer.from_pretrained(out).chat_template == template
        assert GenerationConfig.from_pretrained(out).eos_token_id == stops
    cli("resume", "run").refused("not the data that it began with")


def test_an_argument_that_the_template_cannot_read_is_refused(cli, llama):  # noqa: F811
    data = write_rows(Path("rows.jsonl"), chats(4))
    cli("train", "finetune", "--model", llama, "--data", data, "--template-args", "{mode:all}").refused("the space")
    with pytest.raises(UsageError, match="does not read mode"):
        finetune(llama, data, template_args={"mode": "all"})


def calling(number):
    call = {"function": {"name": "f", "arguments": json.dumps({"n": number})}}
    return {"messages": [*chat("hi"), {"role": "assistant", "tool_calls": [call]}]}


CALLS = "{% for c in m.tool_calls or [] %}{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}"
# What 0.2 has recorded and held out of 40 such rows, on 1 January 2027.
OLD_RUNS = {
    "dated": (DATED, chats(40).__getitem__, "6d7c8ec4bb2d9ddf", [3, 5, 9, 15, 18, 22, 28, 33, 35]),
    "arguments as text": (
        CHAT_TEMPLATE.replace("{{ m.content }}", "{{ m.content }}" + CALLS),
        calling,
        "f398259790303c75",
        [0, 4, 6, 8, 14, 23, 24, 25, 38],
    ),
    "prompts": (
        CHAT_TEMPLATE,
        lambda number: {"prompt": f"say {number} ", "completion": f"a{number}"},
        "b549782073f16b2e",
        [0, 1, 2, 5, 9, 19, 24, 26, 39],
    ),
}


@pytest.mark.parametrize("name", OLD_RUNS)
def test_a_run_of_0_2_keeps_its_split_also_where_its_tokens_were_others(llama, tmp_path, name):
    template, row, fingerprint, held_out = OLD_RUNS[name]
    model = shutil.copytree(llama, tmp_path / "model")
    (model / "chat_template.jinja").write_text(template)
    data = write_rows(tmp_path / "rows.jsonl", map(row, range(40)))
    trainer = finetune(model, data, val_share=0.2)
    trainer.remembered.started = datetime.datetime(2026, 12, 31, 12).astimezone()
    trainer.remembered.fingerprints = frozenset({"of other rows"})
    with pytest.raises(UsageError, match="cannot be found again"):
        trainer.data()
    trainer.remembered.fingerprints = frozenset({fingerprint})
    texts = learned(model, data, date="2027-01-01")
    for _ in range(2):  # and then from what it has remembered
        assert sorted(marked(trainer, trainer.validations[0].data())) == sorted(texts[place] for place in held_out)
        assert marked(trainer, trainer.data()) == [text for place, text in enumerate(texts) if place not in held_out]


@pytest.mark.filterwarnings("ignore:this run is not exact")
def test_a_run_of_0_2_goes_on_and_is_recorded_as_not_exact(llama, tmp_path, run_dir):
    data = write_rows(tmp_path / "rows.jsonl", chats(4))

    def fitted(steps):
        trainer = finetune(llama, data, steps=steps, val_share=0, schedule="constant", warmup="0", device="cpu")
        return trainer.fit(run_dir, progress=False)

    assert [fitted(steps).inexact for steps in (1, 2)] == [[], []]
    for name in ("remembered.zip", "witnesses.jsonl"):  # which 0.2 did not write
        (run_dir / name).unlink()
    assert fitted(2).inexact == []
    for steps in (3, 4):
        assert fitted(steps).inexact == ["onward 0.2 began it, whose loss rounds otherwise"]
