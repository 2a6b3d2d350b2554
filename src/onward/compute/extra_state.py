"""What modules keep through `get_extra_state`, which unlike a buffer is not made alike on several processes."""

from typing import Any

from torch import nn

from onward.base.stateful import Part, ResumeInfo
from onward.compute.distributed.world import World
from onward.compute.weights import holders_of_extra_state


class OwnExtraState(Part):
    """Saves the extra state of each process but the main one, whose own is stored with the weights.

    Load it after those.
    """

    per_process = True

    def __init__(self, holders: list[nn.Module], world: World) -> None:
        self._holders = [] if world.is_main else holders

    def state_dict(self) -> dict[int, Any]:
        return {number: module.get_extra_state() for number, module in enumerate(self._holders)}

    def load_state_dict(self, state: dict[int, Any], resume: ResumeInfo) -> None:
        if not resume.in_memory:
            for number, value in state.items():
                self._holders[number].set_extra_state(value)


def extra_state_parts(model: nn.Module, world: World) -> dict[str, Part]:
    holders = holders_of_extra_state(model.modules())
    return {"extra_state": OwnExtraState(holders, world)} if holders and world.size > 1 else {}
