import pytest
import torch
from torch import nn

from onward import ModelGraph, OnwardWarning, Review
from tests.support import assert_same_run, classifier, fit_with_crashes, network, tensorboard_events


def nodes(run_dir):
    return {node.name: node.op for node in tensorboard_events(run_dir).Graph().node}


class Counting(nn.Module):
    """Every call leaves a mark: in an attribute, in a buffer and on the generator."""

    def __init__(self):
        super().__init__()
        self.layers, self.calls = network(), 0
        self.layers[3].eval()
        self.register_buffer("seen", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        self.seen += 1
        return self.layers(x + torch.rand(4)) + self.calls + self.seen


def test_graph_is_logged_and_leaves_no_trace(tmp_path):
    classifier(model=Counting()).fit(tmp_path / "plain", progress=False)
    trainer = classifier(model=Counting(), hooks=[ModelGraph()])
    trainer.fit(tmp_path / "drawn", progress=False)
    assert_same_run(tmp_path / "plain", tmp_path / "drawn")
    operations = list(nodes(tmp_path / "drawn").values())
    assert (operations.count("aten::linear"), operations.count("aten::batch_norm")) == (2, 1)
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in trainer.model.modules())


def test_graph_outlasts_a_resume(run_dir):
    fit_with_crashes(lambda: classifier(hooks=[ModelGraph()]), run_dir, [4])
    assert "aten::batch_norm" in nodes(run_dir).values()


def test_parts_with_keywords_and_dicts(run_dir):
    class Head(nn.Linear):
        def forward(self, features, *, scale):
            return {"logits": scale * super().forward(features["hidden"]), "note": "text"}

    def review(model, batch, ctx):
        return Review(loss=model.head({"hidden": model.body(batch[0])}, scale=2)["logits"].square().mean())

    model = nn.ModuleDict({"body": nn.Linear(4, 3), "head": Head(3, 2)})
    classifier(model=model, review=review, hooks=[ModelGraph()]).fit(run_dir, progress=False)
    scopes = {name.split("/")[1] for name, operation in nodes(run_dir).items() if operation == "aten::linear"}
    assert scopes == {"Linear[body]", "Head[head]"}


def test_model_that_cannot_be_traced_gives_a_warning(run_dir, capsys):
    class Shy(nn.Linear):
        def forward(self, x):
            if torch.jit.is_tracing():
                raise RuntimeError("no tracing here")
            return super().forward(x)

    with pytest.warns(OnwardWarning, match="cannot be traced: no tracing here"):
        result = classifier(model=Shy(4, 2), hooks=[ModelGraph()]).fit(run_dir, progress=False)
    assert result.step == 15
    assert capsys.readouterr().out == ""


def test_compiled_model(run_dir):
    model = torch.compile(network(), backend="eager")
    classifier("2 steps", model=model, hooks=[ModelGraph()], validate=None).fit(run_dir, progress=False)
    assert "aten::batch_norm" in nodes(run_dir).values()


def test_run_in_memory_is_not_traced():
    model = Counting()
    classifier("2 steps", model=model, hooks=[ModelGraph()], validate=None).fit(progress=False)
    assert model.calls == 2
