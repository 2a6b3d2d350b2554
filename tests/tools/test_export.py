"""Exported files are read by their own readers."""

import os

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

import onward
from onward import Objective, OnwardError, OnwardWarning, Review, Trainer, UsageError, Validate, export, load_weights
from tests.support import CPU, assert_same_weights, classifier, folder_content, walker
from tests.support.cli import Net, cli, named, small  # noqa: F401


def fitted(run, model, review=lambda model, batch, ctx: Review(loss=model(batch).square().mean()), data=None):
    data = data or [torch.rand(4, 3), torch.rand(4, 3)]
    objective = Objective(review, torch.optim.SGD(model.parameters(), 0.01))
    trainer = Trainer(model, objective, data, until="2 steps", validate=Validate(data), compute=CPU)
    trainer.fit(run, progress=False)
    return trainer


def test_weights_from_the_command_line(cli, tmp_path):  # noqa: F811
    cli("train", named(small), "--run-dir", "runs/first", "--quiet")
    before = folder_content(tmp_path / "runs")
    assert "first.safetensors" in cli("export", "runs/first").out
    assert_same_weights(load_file("first.safetensors"), load_weights("runs/first"))
    assert os.stat("first.safetensors").st_mode == os.stat("runs/first/run.json").st_mode
    options = "--checkpoint 5 --average --half --submodule layers.2 --out a/b.safetensors"
    cli("export", "runs/first", *options.split())
    average = load_weights("runs/first", 5, average=True)
    assert_same_weights(
        load_file("a/b.safetensors"), {key: average[f"layers.2.{key}"].half() for key in ("weight", "bias")}
    )
    cli("export", "runs/first", "--out", "model.pt").refused(".safetensors, .pt2, .onnx or .ckpt")
    cli("export", "runs/first", "--out", "runs/first/a.safetensors").refused("inside the run folder")
    cli("export", "runs/first", "--out", "a.onnx", "--half").refused("half precision is for weights")
    cli("export", "runs/first", "--half", "fp8").refused("fp16, bf16")
    cli("export", "runs/first", "--hlaf").refused("--hlaf")
    cli("export", "runs/second").refused("no run")
    assert folder_content(tmp_path / "runs") == before


def test_tied_weights_load_strictly_and_counters_stay_whole(tmp_path):
    inner = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3))
    inner[2].weight = inner[0].weight
    model = nn.Sequential()
    model.add_module("module", inner)
    fitted(tmp_path / "run", model)
    export(tmp_path / "run", path := tmp_path / "a.safetensors", half="bf16")
    expected = model.bfloat16().state_dict()
    assert_same_weights(load_file(path), expected)
    assert_same_weights(load_weights(path), expected)


def test_what_fp16_cannot_hold_is_refused_and_the_old_file_stays(tmp_path):
    walker("1 step", lr=1e5).fit(tmp_path / "run", progress=False)
    with pytest.warns(OnwardWarning, match="its last weights are used"):
        export(tmp_path / "run", path := tmp_path / "a.safetensors")
    with pytest.raises(UsageError, match=r"w holds -1e\+05, which is too large for fp16"):
        export(tmp_path / "run", path, checkpoint="last", half=True)
    assert load_file(path)["w"] == -1e5


def test_a_recipes_model_has_the_scheduled_values_of_its_checkpoint(cli):  # noqa: F811
    cli("train", named(small), "--run-dir", "run", "--quiet")
    done = cli("export", "run", "--out", "model.pt2", "--checkpoint", 5, "--average")
    assert ("takes [any, 4]" in done.out, done.err) == (True, "")
    model = Net().eval()
    model.load_state_dict(load_weights("run", 5, average=True))
    model.temperature = 2.0  # a quarter of the way from 1 to 5
    program = torch.export.load("model.pt2")
    for x in (torch.randn(1, 4), torch.randn(33, 4)):
        torch.testing.assert_close(program.module()(x), model(x))
    assert not program.example_inputs[0][0].any()


def test_onnx_of_a_scripts_model(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    trainer = classifier()
    trainer.fit(tmp_path / "run", progress=False)
    result = export(tmp_path / "run", tmp_path / "model.onnx", trainer=trainer, checkpoint=0)
    assert (result.step, result.shapes) == (0, ((None, 4),))
    assert trainer.model.training
    assert_same_weights(trainer.model.state_dict(), load_weights(tmp_path / "run", "last"))
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx", providers=["CPUExecutionProvider"])
    assert session.get_inputs()[0].shape == ["batch", 4]
    x = torch.randn(17, 4)
    (found,) = session.run(["output"], {"input": x.numpy()})
    torch.testing.assert_close(torch.from_numpy(found), classifier().model.eval()(x))
    assert sorted(each.name for each in tmp_path.iterdir()) == [".onward-outputs", "model.onnx", "run"]


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(5, 3)

    def forward(self, batch):
        states = self.embedding(batch["tokens"])
        if (mask := batch.get("mask")) is not None:
            states = states * mask[..., None]
        return {"states": states, "mean": states.mean(1)}


@pytest.mark.parametrize("ending", ["pt2", "onnx"])
def test_a_file_takes_any_length_and_only_what_the_model_reads_of_a_batch(tmp_path, ending):
    onnxruntime = pytest.importorskip("onnxruntime")
    batch = {"tokens": torch.randint(5, (4, 4)), "y": torch.rand(4, 3), "mask": torch.ones(4, 4), "id": ["secret"] * 4}
    model, path = Tagger(), tmp_path / f"a.{ending}"
    trainer = fitted(tmp_path / "run", model, lambda net, x, ctx: Review((net(x)["mean"] - x["y"]).mean()), [batch])
    assert export(tmp_path / "run", path, trainer=trainer, checkpoint="last").shapes == ((None, None),) * 2
    assert b"secret" not in path.read_bytes()
    given = {"tokens": torch.randint(5, (2, 30)), "mask": torch.rand(2, 30)}
    if ending == "pt2":
        found = torch.export.load(path).module()(given)
    else:
        session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
        outputs = session.run(["output_states", "output_mean"], {f"batch_{key}": given[key].numpy() for key in given})
        found = dict(zip(["states", "mean"], map(torch.from_numpy, outputs), strict=True))
    torch.testing.assert_close(found, model(given))


class Odd(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.layer, self.function = nn.Linear(3, 3), function

    def forward(self, x):
        return self.function(self.layer(x))


def test_a_model_that_needs_its_batch_size_keeps_it(tmp_path):
    trainer = fitted(tmp_path / "run", Odd(lambda x: x.reshape(2, 6)))
    with pytest.warns(OnwardWarning, match=r"takes only \[4, 3\]"):
        assert export(tmp_path / "run", tmp_path / "a.pt2", trainer=trainer).shapes == ((4, 3),)


@pytest.mark.parametrize(
    ("function", "reason"),
    [(lambda x: x if x.sum() > 0 else -x, "it fails with"), (lambda x: x + torch.rand(3), "outputs differ")],
)
def test_a_model_that_does_not_survive_leaves_no_file(tmp_path, function, reason):
    trainer = fitted(tmp_path / "run", Odd(function))
    with pytest.raises(OnwardError, match=f"cannot be exported to a.pt2: .*{reason}"):
        export(tmp_path / "run", tmp_path / "a.pt2", trainer=trainer)
    assert [each.name for each in tmp_path.iterdir()] == ["run"]


def test_a_part_with_a_carried_state(tmp_path):
    def review(model, batch, ctx):
        outputs, state = model["rnn"](batch, ctx.carry)
        return Review(loss=outputs.square().mean(), carry=state)

    model = nn.ModuleDict({"rnn": nn.GRU(3, 5, batch_first=True)})
    trainer = fitted(tmp_path / "run", model, review, onward.chunked([torch.rand(1, 4, 3)], 2))  # 1 layer, 1 sample
    with pytest.raises(UsageError, match=r"never calls the model itself.*\(rnn\)"):
        export(tmp_path / "run", tmp_path / "a.pt2", trainer=trainer)
    export(tmp_path / "run", tmp_path / "a.pt2", trainer=trainer, submodule="rnn")
    inputs = torch.rand(7, 2, 3), torch.rand(1, 7, 5)
    torch.testing.assert_close(torch.export.load(tmp_path / "a.pt2").module()(*inputs), model["rnn"](*inputs))


class Stream(IterableDataset):
    def __iter__(self):
        return iter(torch.ones(8, 3))


def test_a_review_may_prepare_itself_on_the_snapshot_batch_of_a_test_stream(tmp_path):
    def make():
        bank = []

        def review(model, batch, ctx):
            if ctx.snapshot:
                bank[:] = [model(torch.ones(1, 7, 3)).detach().mean()]
            return Review(loss=(model(batch) - bank[0]).square().mean())

        return review

    trainer = fitted(tmp_path / "run", nn.Linear(3, 2), make())
    trainer.objective = Objective(make(), trainer.objective.optimizer)
    trainer.validate, trainer.test = None, DataLoader(Stream(), 4)  # the examples may come from data without a length
    assert export(tmp_path / "run", tmp_path / "model.pt2", trainer=trainer).shapes == ((None, 3),)


@pytest.mark.parametrize("name", ["processor", "feature_extractor", "image_processor", "tokenizer"])
def test_a_pretrained_folder_has_what_prepares_the_inputs(name, run_dir, tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 4, "num_hidden_layers": 0, "num_attention_heads": 1, "vocab_size": 4}
    model, out = nn.Module(), tmp_path / "out"
    model.part = transformers.BertModel(transformers.BertConfig(**sizes))
    model.part.feature_extractor = transformers.BertModel(transformers.BertConfig(**sizes))  # layers, and no such thing
    tokenizer = transformers.BertTokenizer({"[UNK]": 0, "[CLS]": 1, "[SEP]": 2, "word": 3})
    extractor = transformers.Wav2Vec2FeatureExtractor(sampling_rate=123)
    held = {
        "processor": transformers.Wav2Vec2Processor(extractor, tokenizer),
        "feature_extractor": extractor,
        "image_processor": transformers.ViTImageProcessorPil(rescale_factor=0.25),
        "tokenizer": tokenizer,
    }[name]
    setattr(model, name, held)
    trainer = fitted(run_dir, model, lambda model, *_: Review(model.part.pooler.dense.weight.sum()))
    export(run_dir, out, trainer=trainer, format="pretrained", submodule="part")
    assert_same_weights(load_file(out / "model.safetensors"), model.part.state_dict())
    if name in ("processor", "feature_extractor"):
        assert transformers.AutoFeatureExtractor.from_pretrained(out).sampling_rate == 123
    if name in ("processor", "tokenizer"):
        assert transformers.AutoTokenizer.from_pretrained(out).encode("word") == [1, 3, 2]
    if name == "image_processor":
        assert type(held).from_pretrained(out).rescale_factor == 0.25
    setattr(model, name, str.split)
    with pytest.warns(OnwardWarning, match=f"{name} has no save_pretrained"):
        export(run_dir, tmp_path / "bare", trainer=trainer, format="pretrained", submodule="part")
