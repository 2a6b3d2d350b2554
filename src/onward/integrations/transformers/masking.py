"""Makes `DataCollatorForLanguageModeling(seed=...)` resume.

Its generator belongs to one process, and starts again from the seed in any other. So a training batch is masked as
without a seed, by the generator that the run seeds for each batch, and each evaluation starts from the seed.
"""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from onward.integrations.transformers.patching import assigned


class Masking:
    def __init__(self, collator: Any) -> None:
        from transformers import DataCollatorForLanguageModeling

        self._collator = collator
        self._seed = getattr(collator, "seed", None) if isinstance(collator, DataCollatorForLanguageModeling) else None

    def for_training(self) -> AbstractContextManager[None]:
        return self._starting_from(None)

    def for_evaluation(self) -> AbstractContextManager[None]:
        return self._starting_from(self._seed)

    def _starting_from(self, seed: int | None) -> AbstractContextManager[None]:
        if self._seed is None:
            return nullcontext()
        return assigned(self._collator, seed=seed, generator=None, _generator_pid=None)
