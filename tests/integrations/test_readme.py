"""The README's lines for each way in, around objects such as a reader would have."""

import pytest
import torch

import onward
from tests.support import assert_same_weights, lightning_modules, transformers_jobs
from tests.support.accelerate_state import no_accelerator_is_left  # noqa: F401
from tests.support.pages import PAGES, code_of


def own_loop(folder):
    model = torch.nn.Linear(2, 3)
    loader = [(torch.eye(2), torch.tensor([0, 2]))]
    return model, {"model": model, "optimizer": torch.optim.SGD(model.parameters(), 0.1), "loader": loader}


def of_transformers(folder):
    trainer = transformers_jobs.classification(folder)
    return trainer.model, {"trainer": trainer}


def of_lightning(folder):
    module, loader = lightning_modules.Tutorial(), lightning_modules.loader(8)
    return module, {"module": module, "train_loader": loader, "val_loader": loader}


@pytest.mark.parametrize(("number", "make"), list(enumerate([own_loop, of_transformers, of_lightning])))
def test_the_lines_train_the_model_and_store_it(number, make, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, names = make(tmp_path)
    exec(code_of(PAGES[0], "py")[number], {"onward": onward, "F": torch.nn.functional, **names})
    (run,) = (tmp_path / "runs").iterdir()
    first, last = onward.load_weights(run, 0), onward.load_weights(run, "last")
    assert_same_weights(last, model.state_dict())
    assert any(not torch.equal(first[name], last[name]) for name in first)
