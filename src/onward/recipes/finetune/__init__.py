"""Fine-tunes a causal language model: `onward train finetune --model NAME --data FILE`."""

from onward.recipes.finetune.recipe import finetune

__all__ = ["finetune"]
