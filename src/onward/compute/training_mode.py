"""Which modules are switched to training at the start of a run. All others keep the mode that the user gave them."""

from collections.abc import Callable, Iterable

from torch import nn
from torch.optim import Optimizer

from onward.compute.optimizers import parameters_of
from onward.compute.weights import wholly_in_eval


def put_in_training_mode(model: nn.Module, optimizers: Iterable[Optimizer], inform: Callable[[str], None]) -> None:
    if wholly_in_eval(model):
        model.train()
        if not all(parameter.requires_grad for parameter in model.parameters()):
            inform("the model was wholly in eval mode, and is switched to training, its frozen parts too")
    trained = {id(each) for optimizer in optimizers for each in parameters_of(optimizer) if each.requires_grad}
    for module in model.modules():
        if _is_pretrained(module) and not module.training and not trained.isdisjoint(map(id, module.parameters())):
            module.train()
            inform(f"{type(module).__name__} is switched to training, as from_pretrained leaves it in eval mode")


def _is_pretrained(module: nn.Module) -> bool:
    """Whether it is a model of Hugging Face's libraries, none of which is imported for the question."""
    return any(each.__name__ in ("PreTrainedModel", "ModelMixin") for each in type(module).__mro__)
