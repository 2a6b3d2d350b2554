"""The labels of chats under the templates of real models, which are read from the trl package."""

import importlib.util
import json
import re
from collections import Counter
from pathlib import Path

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from onward.recipes.finetune.files import DataFiles, Problems
from onward.recipes.finetune.rows import read_rows
from onward.recipes.finetune.tokens import Encoder
from tests.support.language_models import chat, write_rows

TRL = importlib.util.find_spec("trl")
TEMPLATES = sorted(Path(TRL.origin).with_name("chat_templates").glob("*.jinja")) if TRL else []
TAG = r"<[|\uff5c][^\s<>'\"{}]+>|<\w+\|>|</?(?:s|think|tool_call)>|<(?:start|end)_of_\w+>|\[/?[A-Z_]{4,}\]"

SCHEMA = {"type": "object", "properties": {"city": {"type": "string", "description": "Where"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Tells it", "parameters": SCHEMA}}]
CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "weather", "arguments": '{"city": "LearnB"}'}}
WORDS, SPACES = ("Given", "Learn"), ["", "", " ", "", "\n", ""]
# Each word that begins with Learn must be learned once, and each that begins with Given must be seen and not learned.
ROWS = {
    "plain": {"messages": chat("GivenA", "LearnA", "GivenB", "<table> LearnB")},
    "system": {"system": "GivenS", "messages": chat("GivenA", "LearnA", "GivenB", "LearnB")},
    "weight": {
        "messages": [
            *chat("GivenA"),
            {"role": "assistant", "content": "GivenW", "weight": 0},
            *chat("GivenB", "LearnB"),
        ]
    },
    "reasoning": {
        "messages": [
            *chat("GivenA"),
            {"role": "assistant", "content": "LearnA", "reasoning_content": "LearnR"},
            *chat("GivenB", "LearnB"),
        ]
    },
    "think tags": {"messages": chat("GivenA", "<think>\nLearnR\n</think>\n\nLearnA")},
    "long": {"messages": chat(*(f"{word}{turn}{space}" for turn, space in enumerate(SPACES) for word in WORDS))},
    "tools": {
        "tools": TOOLS,
        "messages": [
            *chat("GivenA"),
            {"role": "assistant", "content": None, "tool_calls": [CALL]},
            {"role": "tool", "name": "weather", "tool_call_id": CALL["id"], "content": "GivenT"},
            {"role": "assistant", "content": "LearnA"},
        ],
    },
}

# What these templates are known to write must not be refused.
TAKEN = {
    "qwen3": ROWS,
    "qwen3_6": ROWS,
    "gptoss": ROWS,
    "glm4moe": ROWS,
    "llama3_2": ROWS,
    "mistral_nemo": ["system", "tools"],
    "deepseekv3": ["system"],
    "deepseek_r1_distill": ["reasoning", "think tags"],
    "qwen2_5": ROWS,
    "gemma4": ["system", "tools"],
}


def tokenizer_for(template):
    """Has a token for each byte, one for two line ends, and a special one for each of the template's tags."""
    names = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "ĊĊ"]
    core = Tokenizer(models.BPE({name: code for code, name in enumerate(names)}, [("Ċ", "Ċ")]))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.add_special_tokens(sorted({"<s>", "</s>", *re.findall(TAG, template)}))
    return PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=template)


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    path = write_rows(tmp_path_factory.mktemp("chats") / "rows.jsonl", ROWS.values())
    return dict(zip(ROWS, read_rows(Problems(DataFiles("rows", (path,)))), strict=True))


def assert_right_labels(encoder, examples, source):
    texts = [encoder.decode(example.tokens) for example in examples]
    answers = [
        answer for example in examples for answer in re.findall(r"(?s)\[\[(.*?)\]\](?!\])", encoder.marked(example))
    ]
    learned = "".join(encoder.decode(example.tokens[example.counted]) for example in examples)
    assert sorted(re.findall(r"(?:Learn|Given)\w", learned)) == sorted(re.findall(r"Learn\w", source))
    assert all(word in "".join(texts) for word in re.findall(r"Given\w", source))
    assert learned.count("<table>") == source.count("<table>")
    assert '\\"' not in learned and "{'" not in learned
    stops = tuple(encoder.decode([token]) for token in encoder.template.stop_tokens())
    assert answers and all(answer.endswith(stops) for answer in answers)
    for example, text in zip(examples, texts, strict=True):
        assert example.tokens.tolist() == encoder.tokenizer.encode(text, add_special_tokens=False)


@pytest.mark.parametrize("path", TEMPLATES, ids=lambda path: path.stem)
def test_answers_are_learned_whole_and_alone_or_the_row_is_refused(path, rows, monkeypatch):
    template = path.read_text("utf-8")
    encoder = Encoder(tokenizer_for(template))
    refused = {}
    for name, row in rows.items():
        if examples := list(
            encoder.examples_of([row], lambda _, why, name=name: refused.update({name: why}), Counter())
        ):
            assert_right_labels(encoder, examples, json.dumps(ROWS[name]))
    assert refused.keys().isdisjoint({"plain", "weight", "long", *TAKEN.get(path.stem, ())}), refused

    looked_up = encoder.template.conversations(rows["long"])
    monkeypatch.setattr("onward.recipes.finetune.template._FEW_ANSWERS", 99)
    assert encoder.template.conversations(rows["long"]) == looked_up
