"""The reader of logs, against a plain split into lines, with blocks that end anywhere."""

import io
import json

import pytest

from onward.runs import log as jsonl

SOUND = [
    {"step": step, "split": "é" * (7 * step % 40)} | ({"event": "x", "time": ""} if step % 4 == 0 else {})
    for step in range(30)
]
DAMAGED = [b"\0" * 90, b'{"step": 3, "lo{"step": 4}', b"[1]", b'{"step": "3"}', b'\xff"event"', b"[" * 9999]


@pytest.fixture(params=[1, 16, 100, 2**18], autouse=True)
def _block_size(request, monkeypatch):
    monkeypatch.setattr(jsonl, "_BLOCK_BYTES", request.param)


def log(newline):
    texts = [json.dumps(line, ensure_ascii=False).encode() for line in SOUND]
    for number, text in enumerate([*DAMAGED, b""]):
        texts.insert(5 * number + 1, text)
    return io.BytesIO(newline.join(texts) + newline + b'{"step": 30, "event": "to')


@pytest.mark.parametrize("newline", [b"\n", b"\r\n"])
def test_damaged_lines_are_counted_and_a_torn_last_one_is_not(newline):
    damage = []
    assert list(jsonl.read_lines(log(newline), on_damage=lambda: damage.append(1))) == SOUND
    assert len(damage) == len(DAMAGED)
    assert jsonl.count_damaged(log(newline)) >= len(DAMAGED) - 2  # two of them look like onward's at a glance
    assert [event.step for event in jsonl.read_events(log(newline))] == [*range(0, 30, 4)]


def test_reading_backwards_gives_each_line_with_its_offset():
    file = log(b"\n")
    content = file.getvalue()
    found = list(jsonl.read_backwards(file))[::-1]
    assert [text for _, text in found] == content.splitlines(keepends=True)
    assert all(content[start:].startswith(text) for start, text in found)
    start, _ = found[-4]
    assert list(jsonl.read_backwards(file, start))[::-1] == found[:-4]
    assert list(jsonl.read_lines(file, start)) == SOUND[-3:]
