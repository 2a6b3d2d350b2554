"""Which attributes of a LightningModule a checkpoint holds, and under which keys."""

from dataclasses import dataclass

import torch
from torch import nn

from onward.integrations.lightning.attributes import Attributes


@dataclass(frozen=True)
class Pool:
    images: tuple = ()


Pool.__module__ = "another_file"


def build():
    class Module(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(nn.Dropout(0.5))
            self.net.register_buffer("centre", torch.zeros(1), persistent=False)
            self.register_buffer("weight", torch.zeros(1))
            self.count, self.unchanged, self.pool = 0, 1, Pool()
            self.net[0].pool = self.pool

    return Module()


STORED = {":count": 3, "net:centre": torch.ones(1), "net.0:p": 0.25, "net.0:new": [1], "pool:images": (2,)}


def test_what_has_changed_is_stored_under_the_keys_of_earlier_versions():
    attributes = Attributes(module := build(), {})
    attributes.mark_start()
    module.count, module.net[0].p, module.net[0].new = 3, 0.25, [1]
    module.net.centre += 1
    module.weight += 1
    object.__setattr__(module.pool, "images", (2,))
    assert {key: stored["value"] for key, stored in attributes.state_dict().items()} == STORED


def test_it_is_loaded_by_any_path_that_leads_to_its_holder():
    stored = STORED | {"net.0.pool:size": 5, "gone.away:count": 9, "<dataset>:epoch": 1}
    state = {key: {"value": value, "on_device": False} for key, value in stored.items()}
    Attributes(module := build(), {}).load_state_dict(state, "cpu")
    assert (module.count, module.net[0].p, module.net[0].new) == (3, 0.25, [1])
    assert (module.pool.images, module.pool.size) == ((2,), 5)
    assert dict(module.named_buffers()) == {"weight": 0, "net.centre": 1}
