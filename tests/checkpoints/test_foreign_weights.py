"""Files in the layouts that other trainers write."""

import argparse
import collections
import pickle
import re
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.optim.swa_utils import AveragedModel

from onward import StoreError, UsageError, load_weights
from tests.support import assert_same_weights, classifier, network


@pytest.fixture
def saved(tmp_path):
    def save(content, **options):
        torch.save(content, tmp_path / "file.pth", **options)
        return tmp_path / "file.pth"

    return save


@pytest.mark.parametrize("zipped", [True, False])
def test_padertorch_with_numpy_scores(saved, zipped):
    weights = network().state_dict()
    hooks = {"ValidationHook": {"ckpt_ranking": [("ckpt_9.pth", np.float64(0.5))], "n_degradations": np.int64(0)}}
    content = {"model": weights, "iteration": 9, "epoch": 1, "optimizer": {"state": {}}, "hooks": hooks}
    path = saved(content, _use_new_zipfile_serialization=zipped)
    assert_same_weights(load_weights(path), weights)
    with pytest.raises(pickle.UnpicklingError):  # nothing stays allowed for others
        torch.load(path, weights_only=True)


def test_a_file_from_numpy_1(saved):
    path = saved({"model": {"w": torch.ones(2)}, "score": np.float32(1)}, _use_new_zipfile_serialization=False)
    path.write_bytes(path.read_bytes().replace(b"numpy._core.", b"numpy.core."))
    assert load_weights(path)["w"].tolist() == [1, 1]


def test_cpjku_masks_and_average(saved):
    live = {"a.weight": torch.tensor([1.0, 2, 3]), "a.prune_mask": torch.tensor([1.0, 0, 1])}
    live |= {"b.weight": torch.tensor([4.0, 0]), "b.prune_mask": torch.zeros(2)}
    average = live | {"a.weight": torch.tensor([5.0, 6, 7])}
    path = saved({"state_dict": live, "swa_state_dict": average, "swa_n": 2, "metrics": {"confusion": np.eye(2)}})
    assert {key: each.tolist() for key, each in load_weights(path).items()} == {
        "a.weight": [1, 0, 3],
        "b.weight": [4, 0],
    }
    assert load_weights(path, average=True)["a.weight"].tolist() == [5, 0, 7]
    with pytest.raises(UsageError, match="no average named 'ema'"):
        load_weights(path, average="ema")
    with pytest.raises(UsageError, match="has no average"):
        load_weights(saved({"state_dict": live}), average=True)


def test_lightning_and_a_submodule(saved):
    model = nn.ModuleDict({"net": network(), "net2": nn.Linear(1, 1)})
    settings = {"args": argparse.Namespace(lr=0.1), "data": Path("data")}
    path = saved({"epoch": 0, "state_dict": model.state_dict(), "hyper_parameters": settings})
    assert_same_weights(load_weights(path), model.state_dict())
    assert_same_weights(load_weights(path, submodule="net"), model.net.state_dict())
    assert_same_weights(load_weights(path, submodule="net.1"), model.net[1].state_dict())
    with pytest.raises(UsageError, match=r"submodule 'nett' is not among .* did you mean 'net'"):
        load_weights(path, submodule="nett")


@pytest.mark.parametrize("wrap", [nn.DataParallel, AveragedModel, lambda net: AveragedModel(nn.DataParallel(net))])
def test_what_wrappers_add_is_removed(saved, tmp_path, wrap):
    wrapped = wrap(network()).state_dict()
    compiled = {key.replace("module.", "module._orig_mod.", 1): value for key, value in wrapped.items()}
    save_file(dict(wrapped), tmp_path / "file.safetensors")
    assert_same_weights(load_weights(tmp_path / "file.safetensors"), network().state_dict())
    assert_same_weights(load_weights(saved(compiled)), network().state_dict())


def test_a_child_named_module_or_model_keeps_its_name(saved):
    weights = {"module.weight": torch.ones(1), "model": torch.ones(1)}
    assert_same_weights(load_weights(saved(weights)), weights)


class Touch:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return open, (self.path, "w")


@pytest.mark.parametrize("writer", ["zip", "pre-zip", "pickle"])
def test_stored_code_is_never_run(saved, tmp_path, monkeypatch, writer):
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    content = {"model_state": network().state_dict(), "logger_state": Touch(marker := tmp_path / "marker")}
    path = saved(content, _use_new_zipfile_serialization=writer == "zip")
    if writer == "pickle":
        path.write_bytes(pickle.dumps(content))
    with pytest.raises(StoreError, match=r"without running code.*'model_state' for olive-oil-ml"):
        load_weights(path)
    assert not marker.exists()
    pickle.loads(pickle.dumps(content))["logger_state"].close()
    assert marker.exists()  # so the test could have failed


class Settings:
    """Like OmegaConf's: an object that holds a filled defaultdict, and types."""

    def __init__(self):
        self.cache, self.kind = collections.defaultdict(dict, now={"%H": "12"}), dict


def test_any_hyper_parameters_of_lightning_are_skipped_unread(saved, tmp_path):
    weights, marker = network().state_dict(), tmp_path / "marker"
    settings = {"cfg": Settings(), "net": network(), "optimizer": partial(torch.optim.Adam, lr=1), "x": Touch(marker)}
    content = {"pytorch-lightning_version": "2.6.6", "state_dict": weights, "hyper_parameters": settings}
    assert_same_weights(load_weights(saved(content)), weights)
    assert not marker.exists()
    with pytest.raises(StoreError, match="holds an object in _extra_state"):
        load_weights(saved(content | {"state_dict": weights | {"_extra_state": [Settings()]}}))


class Layers(list):
    pass


def test_containers_of_any_class_among_lightnings_hyper_parameters(saved):
    attribute_dict = pytest.importorskip("lightning.fabric.utilities.data").AttributeDict
    inner = attribute_dict(window=collections.deque([1, 2], 5), layers=Layers([8]), none=collections.deque())
    settings = attribute_dict(lr=0.1, data=inner, again=inner)
    weights = network().state_dict()
    content = {"pytorch-lightning_version": "2.6.6", "state_dict": weights, "hyper_parameters": settings}
    assert_same_weights(load_weights(saved(content)), weights)
    for state in (inner, Layers([1])):
        with pytest.raises(StoreError, match="holds an object in _extra_state"):
            load_weights(saved(content | {"state_dict": weights | {"_extra_state": state}}))


def test_lightnings_weight_averaging(saved):
    path = saved({"state_dict": {"w": torch.ones(1)}, "current_model_state": {"w": torch.zeros(1)}})
    assert [load_weights(path, average=average)["w"] for average in (None, True, False)] == [1, 1, 0]


@pytest.mark.parametrize("writer", [pickle.dump, torch.save])  # olive-oil-ml calls dill.dump, and once torch.save
def test_the_conversion_that_a_refusal_gives_works(tmp_path, monkeypatch, writer):
    monkeypatch.chdir(tmp_path)
    with open("c1.state", "wb") as file:
        writer({"model_state": network().state_dict(), "logger_state": Settings()}, file)
    with pytest.raises(StoreError) as refusal:
        load_weights("c1.state")
    code = re.search(r"torch\.save\(.*'weights\.pt'\)", str(refusal.value))[0]
    with warnings.catch_warnings(action="ignore", category=ResourceWarning):
        eval(code, {"torch": torch, "dill": pickle, "KEY": "model_state"})
    assert_same_weights(load_weights("weights.pt"), network().state_dict())


def test_files_without_weights(saved, tmp_path):
    with pytest.raises(StoreError, match=r"holds no state dict.*its keys are: epoch, net"):
        load_weights(saved({"epoch": 1, "net": network().state_dict()}))
    with pytest.raises(StoreError, match="holds a Tensor"):
        load_weights(saved(torch.ones(1)))
    with pytest.raises(UsageError, match="is one checkpoint already"):
        load_weights(saved(network().state_dict()), 5)
    with pytest.raises(StoreError, match="no file or run folder"):
        load_weights(tmp_path / "missing.ckpt")
    save_file({"w": torch.ones(99)}, tmp_path / "whole")
    whole = [saved(network().state_dict()).read_bytes(), (tmp_path / "whole").read_bytes()]
    for content in (b"", b"some text\n", *(each[:-40] for each in whole)):
        (tmp_path / "bad").write_bytes(content)
        with pytest.raises(StoreError, match="damaged"):
            load_weights(tmp_path / "bad")


def test_a_run_starts_from_such_a_file(saved, tmp_path):
    weights = {key: value + 1 for key, value in network().state_dict().items()}
    classifier("1 step").fit(tmp_path / "run", progress=False, start_from=saved({"state_dict": weights}))
    assert_same_weights(load_weights(tmp_path / "run", 0), weights)
