"""What the finetune recipe makes of its data: the tokens that are learned, packing, and what is refused."""

import datetime
import json
import random
import shutil
import sys
from collections import Counter
from types import SimpleNamespace

import pytest
from safetensors.torch import load_file, save_file
from transformers import (
    AddedToken,
    AutoTokenizer,
    BertConfig,
    BloomConfig,
    ByT5Tokenizer,
    GenerationConfig,
    LlamaTokenizer,
)

import onward
from onward import OnwardWarning, UsageError
from onward.recipes.finetune import finetune
from onward.recipes.finetune.rows import Row
from onward.recipes.finetune.tokens import Encoder
from tests.support import assert_same_run
from tests.support.language_models import CHAT_TEMPLATE, chat, learned, marked, save_model, shouts, write_rows


@pytest.mark.parametrize(
    ("row", "by_gpt2", "by_llama"),
    [
        ({"text": "to be", "prompt": None, "id": 3}, "t{o be<end>}", "<begin>{to be<end>}"),
        ({"prompt": "1+1=", "completion": "2"}, "1+1={2<end>}", "<begin>1+1={2<end>}"),
        ({"prompt": "", "completion": "hi"}, "<end>{hi<end>}", "<begin>{hi<end>}"),
        ({"prompt": "say ", "completion": "ah"}, "say {ah<end>}", "<begin>say {ah<end>}"),  # " a" is one token
        (
            {"messages": chat("hi", "yo", "so?", "no", "bye"), "prompt": "hi"},
            "User: hi\nAssistant:{ yo<end>}\nUser: so?\nAssistant:{ no<end>}",
            "<begin>[user]hi<turn>\n[assistant]{yo<turn>}\n[user]so?<turn>\n[assistant]{no<turn>}",
        ),
        (
            {"prompt": chat("hi", "yo", "so?"), "completion": [{"role": "Assistant ", "content": "no"}]},
            "User: hi\nAssistant: yo<end>\nUser: so?\nAssistant:{ no<end>}",
            "<begin>[user]hi<turn>\n[assistant]yo<turn>\n[user]so?<turn>\n[assistant]{no<turn>}",
        ),
    ],
)
def test_the_loss_falls_on_a_whole_text_and_on_answers_alone(gpt2, llama, tmp_path, row, by_gpt2, by_llama):
    assert learned(gpt2, tmp_path / "rows.jsonl", [row]) == [by_gpt2]
    assert learned(llama, tmp_path / "rows.jsonl", [row]) == [by_llama]


def test_each_answer_follows_its_own_prompt_if_the_template_rewrites_earlier_turns(llama, tmp_path):
    model = shutil.copytree(llama, tmp_path / "model")
    template = model / "chat_template.jinja"
    template.write_text(template.read_text().replace("m.content", "m.content if loop.last else m.content[-2:]"))
    assert learned(model, tmp_path / "rows.jsonl", [{"messages": chat("hi", "hm, yo", "so", "hm, no")}]) == [
        "<begin>[user]hi<turn>\n[assistant]{hm, yo<turn>}",
        "<begin>[user]hi<turn>\n[assistant]yo<turn>\n[user]so<turn>\n[assistant]{hm, no<turn>}",
    ]


def template_file(folder, text):
    (folder / "chat.jinja").write_text(text)
    return folder / "chat.jinja"


def calling(arguments):
    call = {"function": {"name": "f", "arguments": arguments}}
    return {"messages": [*chat("hi"), {"role": "assistant", "tool_calls": [call]}]}


def reasoned(reasoning, content):
    return {"messages": [*chat("hi"), {"role": "assistant", "content": content, "reasoning_content": reasoning}]}


def writing_calls(expression):
    calls = "{% for c in m.tool_calls or [] %}{{ c.function.name }}{{ " + expression + " }}{% endfor %}"
    return CHAT_TEMPLATE.replace("{{ m.content }}", "{{ m.content }}" + calls)


SYSTEM_IN_LAST_TURN = (
    "{% for m in messages[1:] %}{% if m.role == 'user' %}[{{ messages[0].content if loop.last }}{{ m.content }}]"
    "{% else %}{{ m.content }}<turn>{% endif %}{% endfor %}"
)
STRIPS_REASONING = CHAT_TEMPLATE.replace("m.content", "m.content.split('</think>')[-1]")
NO_END = "{% for m in messages %}{{ '<turn>' if m.role == 'user' else '>' }}{{ m.content }}{% endfor %}"
OPENING = "{{ '>' if add_generation_prompt }}"
ASKED = "<begin>[user]hi<turn>\n[assistant]"


@pytest.mark.parametrize(
    ("template", "row", "expected"),
    [
        (CHAT_TEMPLATE, {"text": "<begin>ab<end>"}, ["<begin>{ab<end>}"]),
        (CHAT_TEMPLATE, {"prompt": "<begin>a", "completion": "b<end>"}, ["<begin>a{b<end>}"]),
        (SYSTEM_IN_LAST_TURN, {"system": "S", "messages": chat(*"qaQA")}, ["[Sq]{a<turn>}", "[q]a<turn>[SQ]{A<turn>}"]),
        (NO_END + OPENING, {"messages": chat("q", "a")}, ["<turn>q>{a<end>}"]),
        (
            CHAT_TEMPLATE + "{{ '<think>' if add_generation_prompt }}",
            {"messages": chat("hi", "<turn>a")},
            [ASKED + "{<turn>a<turn>}"],
        ),
        (
            CHAT_TEMPLATE.partition("{% if add_gen")[0] + "<begin>",
            {"messages": chat("hi", "a")},
            ["<begin>[user]hi<turn>\n{[assistant]a<turn>}"],
        ),
        (CHAT_TEMPLATE, reasoned("hm", "4"), [ASKED + "{<think>\nhm\n</think>\n\n4<turn>}"]),
        (
            STRIPS_REASONING + "{{ '<think>' if add_generation_prompt }}",
            {"messages": chat("hi", "<think>hm</think>4", "so", "<think>ah</think>5")},
            [
                ASKED + "<think>{hm</think>4<turn>}",
                ASKED + "4<turn>\n[user]so<turn>\n[assistant]<think>{ah</think>5<turn>}",
            ],
        ),
        (
            writing_calls("c.function.arguments"),
            calling({"a": 1}) | {"tools": [{"name": "f"}], "system": "f"},
            ['<begin>[system]f<turn>\n[user]hi<turn>\n[assistant]{f{"a": 1}<turn>}'],
        ),
        (writing_calls("c.function.arguments | tojson"), calling('{"a": 1}'), [ASKED + '{f{"a": 1}<turn>}']),
        (writing_calls("c.function.arguments").replace(".name", ".x"), calling({"a": 1}), [ASKED + '{{"a": 1}<turn>}']),
        (writing_calls("c.function.arguments"), calling({"a": 1}), [ASKED + '{f{"a": 1}<turn>}']),
        ("{{ mode }}" + CHAT_TEMPLATE, {"messages": chat("hi", "a")}, ["all" + ASKED + "{a<turn>}"]),
        (
            "{{ mode }}" + CHAT_TEMPLATE,
            {"messages": chat("hi", "a"), "chat_template_kwargs": {"mode": "own"}},
            ["own" + ASKED + "{a<turn>}"],
        ),
    ],
)
def test_the_labels_under_a_given_template(llama, tmp_path, template, row, expected):
    settings = {"chat_template": template_file(tmp_path, template)}
    settings["template_args"] = {"mode": "all"} if "mode" in template else None
    assert learned(llama, tmp_path / "rows.jsonl", [row], **settings) == expected


def test_an_answer_that_only_the_next_turn_ends_is_learned_with_that_turns_token(llama, tmp_path):
    model = shutil.copytree(llama, tmp_path / "model")
    GenerationConfig(eos_token_id=[0, 2]).save_pretrained(model)
    template = template_file(tmp_path, NO_END + OPENING)
    found = learned(model, tmp_path / "rows.jsonl", [{"messages": chat(*"qaQA")}], chat_template=template)
    assert found == ["<turn>q>{a<turn>}Q>{A<turn>}"]


@pytest.mark.parametrize(
    ("template", "row", "message"),
    [
        (CHAT_TEMPLATE, calling({"city": "Oslo"}), "leaves out a tool call of message 2"),
        (writing_calls("c.function.arguments"), calling({}) | {"tools": [{"name": "f"}]}, "leaves out the tools"),
        (CHAT_TEMPLATE.replace("]{", "]</think>{"), reasoned("hm", "4"), "leaves out the reasoning"),
        ("{{ '[THINK]' if thinking }}" + CHAT_TEMPLATE, reasoned("hm", "4"), "leaves out the reasoning"),
        (CHAT_TEMPLATE, calling("{cut"), "must be a JSON object"),
        (
            CHAT_TEMPLATE.replace("m.content", "m.content.split('>')[-1]"),
            {"messages": chat("q", "<b>hm</b>4")},
            "some of the content",
        ),
        (
            CHAT_TEMPLATE.replace("in messages", "in messages[1:]"),
            {"system": "Be brief", "messages": chat("q", "a")},
            "message 1, the system's",
        ),
        (CHAT_TEMPLATE, {"system": "S", "prompt": "q", "completion": "a"}, "put it into the prompt"),
        (
            CHAT_TEMPLATE,
            {"messages": [*chat("q"), {"role": "assistant", "content": "a", "weight": 0}]},
            "every answer has the weight 0",
        ),
        (
            CHAT_TEMPLATE,
            {"messages": [*chat("q"), {"role": "assistant", "content": "a", "weight": 0.5}]},
            "must be 0 or 1",
        ),
    ],
)
def test_a_row_that_would_be_learned_as_another_is_refused(llama, tmp_path, template, row, message):
    with pytest.raises(UsageError, match=message):
        learned(llama, tmp_path / "rows.jsonl", [row], chat_template=template_file(tmp_path, template))


@pytest.mark.parametrize(
    ("expression", "word", "expected"),
    [
        ("'on' if x else 'off'", "no", "off"),
        ("'off' if x is false else 'on'", "Off", "off"),
        ("'on' if x is true else 'off'", "yes", "on"),
        ("'language ' + x", "no", "language no"),
        ("'off' if x == 'off' else 'on'", "off", "off"),
        ("'on' if x.lower() == 'on' else 'off'", "off", "off"),
    ],
)
def test_yes_and_no_are_booleans_unless_the_template_reads_them_as_text(llama, expression, word, expected):
    tokenizer = AutoTokenizer.from_pretrained(llama)
    tokenizer.chat_template = "{{ " + expression + " }}"
    for of_run, of_row in (({"x": word}, {}), ({}, {"x": word})):
        template = Encoder(tokenizer, arguments=of_run).template
        assert template.render(Row(1, template_args=of_row), chat("q")) == expected


def test_tools_that_are_neither_written_nor_called_are_warned_of(llama, tmp_path):
    rows = [{"messages": chat("hi", "a"), "tools": [{"name": "f"}]}]
    with pytest.warns(OnwardWarning, match="1 of the rows list tools that the chat template does not write"):
        assert learned(llama, tmp_path / "rows.jsonl", rows) == [ASKED + "{a<turn>}"]
    template = template_file(tmp_path, "{{ tools[0].name if tools }}" + CHAT_TEMPLATE)
    assert learned(llama, tmp_path / "rows.jsonl", chat_template=template) == ["f" + ASKED + "{a<turn>}"]


def test_a_long_chat_is_rendered_no_more_often_than_a_shorter_one(llama, monkeypatch):
    template, counts = Encoder(AutoTokenizer.from_pretrained(llama)).template, Counter()
    template.conversations(Row(1, messages=chat("q", "a")))
    render = template.render
    monkeypatch.setattr(
        template, "render", lambda row, *more, **options: counts.update([row.line]) or render(row, *more, **options)
    )
    for turns in (6, 60):
        (pieces,) = template.conversations(Row(turns, messages=chat(*map(str, range(2 * turns)))))
        assert pieces[1::2] == [f"{number}<turn>" for number in range(1, 2 * turns, 2)]
    assert counts[6] == counts[60]


@pytest.mark.parametrize("side", ["lstrip", "rstrip"])
def test_a_stop_token_that_swallows_spaces_is_learned_and_no_other(llama, side):
    """Phi-3's do so."""
    tokenizer = AutoTokenizer.from_pretrained(llama)
    tokenizer.add_tokens([AddedToken(tag, special=True, **{side: True}) for tag in ("<stop>", "[user]")])
    tokenizer.chat_template = CHAT_TEMPLATE.replace("<turn>", "<stop>")
    encoder = Encoder(tokenizer)
    (example,) = encoder.examples_of([Row(1, messages=chat("q", "a", "r", "b"))], pytest.fail, Counter())
    assert encoder.decode(example.tokens[example.counted]) == "a<stop>b<stop>"


def test_a_tokenizer_in_python_gives_the_same_labels():
    encoder = Encoder(ByT5Tokenizer())
    (example,) = encoder.examples_of([Row(1, messages=chat("q", "a", "r", "b"))], pytest.fail, Counter())
    assert encoder.decode(example.tokens[example.counted]) == " a</s> b</s>"


def test_an_answer_with_the_label_false_is_left_out(gpt2, tmp_path):
    rows = [{"prompt": "?", "completion": str(label), "label": label} for label in (True, False)]
    with pytest.warns(OnwardWarning, match="1 of the rows have the label false"):
        found = learned(gpt2, tmp_path / "rows.jsonl", [*rows, {"text": "ab", "label": False}])
    assert found == ["?{True<end>}", "a{b<end>}"]


def test_a_token_without_an_embedding_is_found_before_training(gpt2, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(folder := shutil.copytree(gpt2, tmp_path / "model"))
    tokenizer.add_tokens(["<extra>"])
    tokenizer.save_pretrained(folder)
    assert learned(folder, answers(tmp_path / "a.jsonl", "0")) == ["?{0<end>}"]
    with pytest.raises(UsageError, match="line 2: it has the token '<extra>'"):
        finetune(folder, answers(tmp_path / "a.jsonl", "0", "<extra>"))


def test_sentencepiece_adds_no_space_before_an_answer():
    names = ["<unk>", "<s>", "</s>", "\u2581", "a", "b", "\u2581b"]
    encoder = Encoder(LlamaTokenizer(vocab={name: code for code, name in enumerate(names)}, merges=[("\u2581", "b")]))
    (example,) = encoder.examples_of([Row(1, prompt="a ", completion="ba")], pytest.fail, Counter())
    assert encoder.marked(example).removeprefix("<s>").strip() == "a[[ ba</s>]]"


class Preempt(onward.Hook):
    def after_step(self, trainer):
        if trainer.step == 2:
            raise ZeroDivisionError


def test_a_template_is_given_the_day_of_the_first_start(llama, tmp_path, monkeypatch):
    data = write_rows(tmp_path / "rows.jsonl", [{"messages": chat(str(number), "a")} for number in range(12)])
    template = template_file(tmp_path, "{{ strftime_now('%-d %b %Y') }}" + CHAT_TEMPLATE)

    def on_day(day, **settings):
        clock = SimpleNamespace(date=SimpleNamespace(today=lambda: datetime.date(2020, 1, day)))
        monkeypatch.setattr("onward.recipes.finetune.template.datetime", clock)
        return finetune(llama, data, chat_template=template, steps=4, new_tokens=1, save_every="1 step", **settings)

    on_day(9).fit(tmp_path / "unbroken", progress=False)
    (first := on_day(9)).hooks.append(Preempt())
    with pytest.raises(ZeroDivisionError):
        first.fit(tmp_path / "broken", progress=False)
    (resumed := on_day(10)).fit(tmp_path / "broken", progress=False)
    assert_same_run(tmp_path / "unbroken", tmp_path / "broken")
    held_out = [marked(run, run.validations[0].data()) for run in (resumed, on_day(10), on_day(10, date="2020-01-09"))]
    assert held_out[0][0].startswith("9 Jan 2020<begin>")
    assert held_out[0] == [text.replace("10 Jan", "9 Jan") for text in held_out[1]] == held_out[2]


def test_the_start_shows_the_counts_and_a_marked_row(gpt2, tmp_path, capsys):
    trainer = finetune(
        gpt2, answers(tmp_path / "a.jsonl", "01", "2"), val_data=answers(tmp_path / "b.jsonl", "3"), new_tokens=1
    )
    trainer.fit()
    assert (
        "training on 2 rows of 7 tokens, 5 of them in the loss; "
        "validating on 1 row of 3 tokens, 2 of them in the loss\n"
        'the first row, with the learned tokens in [[ ]]: "?[[01<end>]]"\n'
    ) in capsys.readouterr().err


def test_rows_stay_on_their_side_when_others_are_added(gpt2, tmp_path):
    sides, remembered = [], {}
    for count in (10, 40):
        trainer = finetune(gpt2, answers(tmp_path / "a.jsonl", *map(str, range(count))), val_share=0.2 * 20 / count)
        trainer.remembered.update(remembered)
        sides.append([set(marked(trainer, data())) for data in (trainer.data, trainer.validations[0].data)])
        remembered = trainer.remembered
    (trained, held_out), (more_trained, more_held_out) = sides
    assert trained < more_trained and held_out <= more_held_out and not more_trained & more_held_out


def test_of_a_plain_text_the_end_validates_and_every_token_is_a_target_once(gpt2, tmp_path):
    (tmp_path / "book.txt").write_bytes(b"0123456\r\n89ABCDEFGHI")
    trainer = finetune(gpt2, tmp_path / "book.txt", length=6, val_share=0.2)
    assert marked(trainer, trainer.data()) == ["0{123456}", "6{\n89ABC}", "C{DEF}"]
    assert marked(trainer, trainer.validations[0].data()) == ["F{GHI<end>}"]


def test_held_out_rows_follow_from_their_content_alone(gpt2, tmp_path):
    rows, found = shouts() * 2, []
    for seed in range(2):
        random.Random(seed).shuffle(rows)
        trainer = finetune(gpt2, write_rows(tmp_path / "rows.jsonl", rows), val_share=0.2, seed=seed)
        found.append([sorted(marked(trainer, data())) for data in (trainer.data, trainer.validations[0].data)])
    (trained, held_out), again = found
    assert again == [trained, held_out]
    assert (len(trained), len(held_out), set(trained) & set(held_out)) == (12, 4, set())


def test_packed_texts_are_cut_anywhere_and_answers_stay_with_their_prompts(gpt2, tmp_path):
    texts = [{"text": text} for text in ("012", "3456789", "X")]
    assert learned(gpt2, tmp_path / "a.jsonl", texts, pack=True, length=6) == ["0{12<end>}3{4}", "5{6789<end>}"]
    rows = [{"prompt": "?", "completion": "x" * size} for size in (1, 2, 5, 4)]
    trainer = finetune(gpt2, write_rows(tmp_path / "b.jsonl", rows), val_data=tmp_path / "b.jsonl", pack=True, length=8)
    assert [item["position_ids"].tolist() for item in trainer.data().dataset] == [
        [0, 1, 2, 3, 4, 5, 0, 1],
        [0, 1, 2, 3, 4, 0, 1, 2],
    ]


SAVED_AS = {
    "rows.jsonl": lambda text: text.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
    "utf16.jsonl": lambda text: text.encode("utf-16"),
    "ROWS.TXT": lambda text: text.encode(),
    "list.json": lambda text: json.dumps([json.loads(line) for line in text.split("\n")[:-1]], indent=1).encode(),
}


@pytest.mark.parametrize("name", SAVED_AS)
def test_rows_read_the_same_however_they_were_saved(gpt2, tmp_path, name):
    rows = [{"prompt": "café\N{LINE SEPARATOR}", "completion": "olé"}, *shouts()]
    expected = learned(gpt2, tmp_path / "clean.jsonl", rows)
    (tmp_path / name).write_bytes(SAVED_AS[name]((tmp_path / "clean.jsonl").read_text("utf-8")))
    assert learned(gpt2, tmp_path / name) == expected


def test_all_bad_rows_are_listed_together_by_line(llama, tmp_path):
    cases = [
        ('{"text": "cut', "line 3: it is not JSON (Unterminated string starting at column 10)"),
        ('"words"', "line 4: it must be an object"),
        ({"input": "a", "output": "b"}, "lines 5-6: it needs text, or prompt and completion, or messages, or instru"),
        ({"input": "c", "output": "d"}, None),
        ({"prompt": "a", "completion": None}, "line 7: it has no completion"),
        ({"prompt": "a", "completion": 4}, "line 8: the completion must be a string"),
        ({"text": " "}, "line 9: the text is empty"),
        ({"text": "\ud83d"}, "line 10: it holds half of a surrogate pair"),
        ({"messages": "hi"}, "line 11: the messages must be a list"),
        ({"messages": [{"role": "agent", "content": "a"}]}, "line 12: in message 1, the role is 'agent'"),
        ({"messages": chat("a")}, "line 13: no message is the assistant's"),
        ({"messages": chat("a", "")}, "line 14: in message 2, the content is empty"),
        ({"messages": chat("a", "b")[::-1]}, "line 15: the first message is the assistant's"),
        (
            {"messages": [*chat("a"), {"role": "system", "content": "b"}, *chat("c", "d")]},
            "line 16: the model's chat template refuses it: system must be first",
        ),
        ({"prompt": "x" * 96, "completion": "y"}, "line 17: its prompt leaves no room for an answer in 96 tokens"),
    ]
    lines = ['{"text": "fine"}', "", *(row if isinstance(row, str) else json.dumps(row) for row, _ in cases)]
    (tmp_path / "rows.jsonl").write_text("\n".join(lines))
    with pytest.raises(UsageError, match="has 15 problems") as caught:
        finetune(llama, tmp_path / "rows.jsonl")
    found, expected = str(caught.value).split("\n  ")[1:], [start for _, start in cases if start]
    assert [line[: len(start)] for line, start in zip(found, expected, strict=True)] == expected


def test_an_answer_that_is_too_long_is_cut_with_a_warning(gpt2, tmp_path):
    rows = [{"prompt": "?", "completion": "012"}, {"prompt": "?", "completion": "0123"}]
    with pytest.warns(OnwardWarning, match="1 of the rows have more than 4 tokens .* at line 2"):
        assert learned(gpt2, tmp_path / "rows.jsonl", rows, length=4) == ["?{012<end>}", "?{0123}"]


def answers(path, *completions):
    return write_rows(path, [{"prompt": "?", "completion": completion} for completion in completions])


def test_an_answer_beyond_the_model_is_cut_only_if_a_length_is_given(gpt2, tmp_path):
    data, short = answers(tmp_path / "a.jsonl", "0", "1" * 96), answers(tmp_path / "b.jsonl", "2", "3")
    for files in ({"data": data}, {"data": short, "val_data": data}, {"data": short, "test_data": data}):
        with pytest.raises(UsageError, match=r"line 2: it has more than 96 tokens.*set length to 96"):
            finetune(gpt2, **files)
    with pytest.warns(OnwardWarning, match="lose their end"):
        assert learned(gpt2, data, length=96)[1] == "?{" + "1" * 96 + "}"


def test_the_stored_length_cuts_no_row_that_is_added_later(gpt2, tmp_path):
    data, settings = answers(tmp_path / "a.jsonl", "0"), {"val_share": 0, "chat": False}
    first = finetune(gpt2, data, **settings)
    answers(data, "0", "1" * 96)
    stored, chosen = (finetune(gpt2, data, length=length, **settings) for length in (first.derived["length"], 4))
    for resumed in (stored, chosen):
        resumed.remembered.update(first.remembered)
    with pytest.raises(UsageError, match="line 2: it has more than 96 tokens"):
        stored.data()
    with pytest.warns(OnwardWarning, match="lose their end"):
        assert marked(chosen, chosen.data()) == ["?{0<end>}", "?{1111}"]


def test_held_out_answers_are_scored_whole_also_with_the_stored_length(gpt2, tmp_path, run_dir, monkeypatch):
    monkeypatch.setattr("onward.recipes.finetune.corpus._USUAL_LENGTH", 8)
    data, long = answers(tmp_path / "a.jsonl", "0", "1"), answers(tmp_path / "b.jsonl", "2" * 30)
    for length in (None, 8):
        trainer = finetune(gpt2, data, test_data=long, length=length, new_tokens=1)
        trainer.fit(run_dir, progress=False)
        assert (trainer.derived["length"], marked(trainer, trainer.test())) == (8, ["?{" + "2" * 30 + "<end>}"])


@pytest.mark.parametrize("setting", ["val_data", "test_data"])
def test_held_out_rows_are_not_trained_on(gpt2, tmp_path, setting):
    data, held = answers(tmp_path / "a.jsonl", *"01231"), answers(tmp_path / "b.jsonl", *"19")
    trainer = finetune(gpt2, data, **{"val_data": answers(tmp_path / "c.jsonl", "8"), setting: held})
    with pytest.warns(OnwardWarning, match="2 of the rows of .*a.jsonl are also in .*b.jsonl"):
        assert marked(trainer, trainer.data()) == [f"?{{{answer}<end>}}" for answer in "023"]
    with pytest.raises(UsageError, match="every row of"):
        finetune(gpt2, data, **{setting: shutil.copy(data, tmp_path / "copy.jsonl")}).data()
    (tmp_path / "all.txt").write_text(" ".join(map(str, range(99))))
    (tmp_path / "part.txt").write_text(" ".join(map(str, range(20, 60))))
    with pytest.raises(UsageError, match=r"part.txt is also in .*all.txt"):
        finetune(gpt2, tmp_path / "all.txt", **{setting: tmp_path / "part.txt"}).data()


def test_a_later_test_leaves_out_the_rows_that_the_run_has_trained_on(gpt2, tmp_path):
    data, val = answers(tmp_path / "a.jsonl", *"012"), answers(tmp_path / "b.jsonl", "8")
    (first := finetune(gpt2, data, val_data=val)).data()
    later = finetune(gpt2, data, val_data=val, test_data=answers(tmp_path / "c.jsonl", *"19"))
    later.remembered.update(first.remembered)
    with pytest.warns(OnwardWarning, match="1 of the rows .* that the run has trained on"):
        assert marked(later, later.test()) == ["?{9<end>}"]


@pytest.mark.parametrize(("lost", "lora"), [(".mlp.", 2), (".mlp.", 0), ("lm_head", 2), ("lm_head", 0)])
def test_a_base_that_lacks_weights_is_refused_unless_they_are_a_head_that_is_trained(llama, tmp_path, lost, lora):
    file = shutil.copytree(llama, tmp_path / "base") / "model.safetensors"
    save_file({key: value for key, value in load_file(file).items() if lost not in key}, file, {"format": "pt"})
    sound = lost == "lm_head" and not lora
    with pytest.warns(OnwardWarning, match="head is trained") if sound else pytest.raises(UsageError, match="lacks"):
        finetune(file.parent, write_rows(tmp_path / "rows.jsonl", shouts()), lora=lora)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("rows.jsonl", " \n", "is empty"),
        ("rows.json", "[]", "holds no row"),
        ("rows.json", '[{"text": "a"},\n{"text": 1}]', "item 2: the text must be a string"),
        ("rows.json", '[{"text": "a"}\n{"text": "b"}]', "line 2: it is not JSON"),
        ("rows.csv", "question,answer\na,b\n", "name its own with columns"),
        ("rows.jsonl", '{"prompt": "a", "completion": "b"}\n' * 3, "too little to both train and validate on"),
    ],
)
def test_a_file_that_cannot_be_used_says_why(gpt2, tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(UsageError, match=message):
        finetune(gpt2, tmp_path / name).data()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"length": 97}, "has only 96 positions"),
        ({"lora": -1}, "lora must be 0 or more"),
        ({"lora_alpha": 8}, "set lora to a rank too"),
        ({"lora": 2, "lora_targets": ["c_attn", "q_proj"]}, "names 'q_proj', but the model's layers are c_attn, c_fc"),
        ({"model": "./no-such-folder"}, "neither a folder nor a name"),
    ],
)
def test_a_wrong_setting_is_named(gpt2, tmp_path, settings, message):
    with pytest.raises(UsageError, match=message):
        finetune(**{"model": gpt2, "data": write_rows(tmp_path / "rows.jsonl", shouts())} | settings)


def test_a_model_that_would_learn_the_wrong_thing_is_refused(gpt2, tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", shouts())
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    with pytest.raises(UsageError, match="a token sees those after it"):
        finetune(save_model(tmp_path / "bert", BertConfig, intermediate_size=16, **sizes), data)
    finetune(save_model(tmp_path / "bloom", BloomConfig, **sizes), data)
    with pytest.raises(UsageError, match="cannot keep packed examples from seeing each other"):
        finetune(tmp_path / "bloom", data, pack=True)
    with pytest.raises(UsageError, match="has no tokenizer"):
        finetune(shutil.copytree(gpt2, tmp_path / "bare", ignore=shutil.ignore_patterns("tokenizer*")), data)


def test_without_peft_the_extra_is_named(gpt2, monkeypatch):
    monkeypatch.setitem(sys.modules, "peft", None)
    with pytest.raises(UsageError, match=r"needs peft: pip install '\.\[finetune\]'"):
        finetune(gpt2, "rows.jsonl", lora=2)
