"""The text recipe."""

import json
import math
import unicodedata

import pytest
import torch
import torch.nn.functional as F

import onward
from onward import OnwardWarning, UsageError
from onward.cli.main import main
from onward.recipes.reading import read_text
from onward.recipes.text import side_by_side, text
from onward.tools.restore import rebuilt
from tests.support import assert_resumes_exactly, lines, tensorboard_events

VERSE = "{naïve: “café” #5 €}\n- it's\tnull\n" * 30
TINY = {"width": 16, "batch_size": 4, "chunk": 8, "device": "cpu"}


@pytest.fixture
def file(tmp_path):
    path = tmp_path / "verse.txt"
    path.write_text(VERSE, encoding="utf-8")
    return path


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("content", [VERSE, "€5\n", "ÄÖÜ\n", "plain\n" * 5000 + "é"], ids=range(4))
def test_text_reads_the_same_however_it_was_saved(tmp_path, content, encoding, newline):
    (tmp_path / "file").write_bytes(content.replace("\n", newline).encode(encoding))
    assert read_text(tmp_path / "file") == content


@pytest.mark.parametrize("header", ["", "path,label\n"])
@pytest.mark.parametrize("labels", ["猫 鳥 車", "门铃 猫", "قطة مطر", "кошка дождь", "½ → °C", "… — “so”"])
def test_a_table_of_short_labels_is_not_taken_for_windows_1252(tmp_path, labels, header):
    rows = [f"{label}/{label}_{number:03}.wav,{label}\n" for number in range(100) for label in labels.split()]
    content = header + "".join(rows)
    (tmp_path / "file").write_bytes(content.encode("utf-8"))
    assert read_text(tmp_path / "file") == content


@pytest.mark.parametrize(
    ("content", "message"), [(None, "cannot read"), (b"", "0 characters"), (b"short", "too few"), (b"a\0b", "not text")]
)
def test_a_file_that_cannot_be_learned_says_why(tmp_path, content, message):
    if content is not None:
        (tmp_path / "file").write_bytes(content)
    with pytest.raises(UsageError, match=message):
        text(tmp_path / "file")


@pytest.mark.parametrize("size", [2, 9, 32, 33, 34, 1000])
def test_every_character_but_the_first_is_a_target_once(size):
    inputs, targets = side_by_side(torch.arange(size), 4, 8)
    real = targets != -100
    assert len(inputs) <= 4
    assert (inputs[real].tolist(), targets[real].tolist()) == (list(range(size - 1)), list(range(1, size)))


@pytest.mark.parametrize("carry", [True, False])
def test_training_and_validation_equal_a_hand_written_loop(tmp_path, carry):
    content = VERSE[:321] + VERSE[:81]  # 4 streams of 80 characters train, and 4 of 20 validate
    (tmp_path / "file").write_text(content, encoding="utf-8")
    trainer, twin = (text(tmp_path / "file", carry=carry, val_share=81 / 402, **TINY) for _ in range(2))
    history = trainer.fit(progress=False).history
    model, codes = twin.model, torch.tensor([sorted(set(content)).index(each) for each in content])

    def losses(codes):
        state = None
        for inputs, targets in zip(codes[:-1].view(4, -1).split(8, 1), codes[1:].view(4, -1).split(8, 1), strict=True):
            logits, state = model(inputs, state)
            state = tuple(each.detach() for each in state) if carry else None
            yield F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="none")

    optimizer = torch.optim.Adam(model.parameters())
    for step, loss in enumerate(losses(codes[:321])):
        optimizer.param_groups[0]["lr"] = 7e-3 * min(1, 1 - 0.99 * (step - 4) / 6)
        optimizer.zero_grad()
        loss.mean().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    torch.testing.assert_close(trainer.model.state_dict(), model.state_dict(), atol=1e-6, rtol=0)
    bits = float(torch.cat(list(losses(codes[321:]))).detach().mean()) / math.log(2)
    assert [line["bits_per_char"] for line in history if line["split"] == "val"] == pytest.approx([bits], abs=1e-5)


def test_accents_that_were_taken_apart_are_joined(file):
    file.write_text(unicodedata.normalize("NFD", VERSE), encoding="utf-8")
    assert text(file).derived["alphabet"] == "".join(sorted(set(VERSE)))


@pytest.mark.parametrize(("characters", "streams"), [(100, 4), (100_000, 11), (1_000_000, 64)])
def test_a_short_text_gets_fewer_streams(file, characters, streams):
    file.write_text("ab" * (characters // 2))
    assert text(file).derived["batch_size"] == streams


def test_it_resumes_in_mid_stream(file, tmp_path):
    assert_resumes_exactly(lambda: text(file, epochs=2, **TINY), tmp_path, [5, 40])


def test_a_run_writes_and_is_tested_without_its_data(file, tmp_path, run_dir, capsys):
    settings = ["--epochs", "6", "--width", "32", "--batch-size", "4", "--chunk", "8", "--lr", "0.03", "--quiet"]
    assert main(["train", "text", "--data", str(file), "--run-dir", str(run_dir), *settings]) == 0
    assert lines(run_dir, "val")[-1]["bits_per_char"] < 0.3
    events = tensorboard_events(run_dir)
    (tag,) = [tag for tag in events.Tags()["tensors"] if tag.startswith("val/sample")]
    assert "“café”" in events.Tensors(tag)[-1].tensor_proto.string_val[0].decode()

    file.unlink()
    assert onward.load(run_dir).alphabet == "".join(sorted(set(VERSE)))
    new, out = tmp_path / "new.txt", tmp_path / "out.txt"
    new.write_text("{naïve\n\n- it\n", encoding="utf-16")
    assert main(["predict", str(run_dir), "--data", str(new), "--out", str(out)]) == 0
    assert [part[:10] for part in out.read_text("utf-8").split("\n\n---\n\n")] == ["{naïve: “c", "- it's\tnul", ""]
    new.write_text(VERSE, encoding="utf-8")
    capsys.readouterr()
    assert main(["test", str(run_dir), "--data", str(new)]) == 0
    assert json.loads(capsys.readouterr().out)["scores"]["bits_per_char"] < 0.3


def test_characters_outside_the_alphabet_are_named_and_never_written(file):
    model = text(file, **TINY).model
    with pytest.warns(OnwardWarning, match="outside the model's alphabet.*'Zß'"):
        assert model.encode("aßZ").tolist() == [model.alphabet.index("a"), *[len(model.alphabet)] * 2]
    model.head.bias.data[-1] = 100
    assert set(model.generate("a", 50)) <= set(VERSE)


def test_shakespeare_is_learned_beyond_letter_pairs(real_data, tmp_path):
    (tmp_path / "part").write_text(read_text(real_data / "tinyshakespeare.txt")[:150_000])
    result = text(tmp_path / "part", width=64, batch_size=32, lr=0.02, device="cpu").fit(progress=False)
    assert result.best.score / math.log(2) < 3.2  # counts of letter pairs give about 3.5


LINES = [f"line {number} of the text\n" for number in range(100, 200)]  # the last ten validate


def decoded(trainer, data):
    codes = torch.cat([targets for _, targets in data()], 1).flatten()
    return "".join(trainer.model.alphabet[code] for code in codes.tolist() if code >= 0)


@pytest.mark.parametrize(("before", "after"), [(LINES[:40], []), ([], LINES[:40])], ids=["in front", "behind"])
def test_a_run_validates_on_the_same_text_when_more_is_added(tmp_path, run_dir, before, after):
    file = tmp_path / "lines.txt"
    file.write_text("".join(LINES))
    assert main(["train", "text", "--data", str(file), "--run-dir", str(run_dir), "--width", "4", "--quiet"]) == 0
    file.write_text("".join(before + LINES + after))
    trainer, _ = rebuilt(run_dir, [("batch_size", "1")])
    assert decoded(trainer, trainer.validations[0].data) == "".join(LINES[90:])[1:]
    assert decoded(trainer, trainer.data) == "".join(before + LINES[:90] + after)[1:]

    file.write_text("".join(LINES[:95]))
    with pytest.raises(UsageError, match="may hold text that it has trained on"):
        rebuilt(run_dir)[0].data()
    file.write_text("fine text, then often\n" * 50)
    with pytest.warns(OnwardWarning, match="alphabet"):
        assert list(rebuilt(run_dir)[0].data())
