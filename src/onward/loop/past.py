"""What a trainer remembers from one call of `fit` to the next."""

from dataclasses import dataclass, field

from onward.core.clock import Clock
from onward.core.ranking import Best
from onward.core.settings import Declared
from onward.store.folder import Folder, MemoryFolder


@dataclass
class Past:
    """The last fit, as it ended.

    Attributes:
        folder: Where it ran.
        is_current: Whether it left the model and the optimizers as its last checkpoint has them.
        memory: The run that goes on whenever `fit` is given no folder.
        spent: The iterators that any fit has read from.
    """

    declared: Declared
    clock: Clock
    seed: int | None = None
    best: Best | None = None
    folder: Folder | None = None
    memory: MemoryFolder = field(default_factory=MemoryFolder)
    is_current: bool = False
    spent: list[object] = field(default_factory=list)
