"""Pickling of torch objects so that they load in another process, whatever devices it has."""

import copy
import copyreg
import sys
from collections import OrderedDict

import torch

_HOOKS_INSTALLED_ATTRIBUTE = "_output_capturing_hooks_installed"


def reduce_torch_object(obj: object) -> object:
    """Return the result of `Pickler.reducer_override` for `obj`, which may be NotImplemented.

    Tensors move to the CPU, and modules lose the forward hooks that transformers added.
    """
    if isinstance(obj, torch.Tensor) and not obj.is_cpu:
        if isinstance(obj, torch.nn.Parameter):
            return torch.nn.Parameter, (obj.detach().cpu(), obj.requires_grad)
        return torch.as_tensor, (obj.detach().cpu(),)
    if not isinstance(obj, torch.nn.Module):
        return NotImplemented
    # On first use, transformers adds hooks that cannot be pickled. It will add them again.
    hooks = OrderedDict(
        (hook_id, hook)
        for hook_id, hook in obj._forward_hooks.items()
        if not getattr(hook, "__module__", "").startswith("transformers.")
    )
    modeling_module = sys.modules.get("transformers.modeling_utils")  # An optional, slow import.
    is_pretrained_model = modeling_module and isinstance(obj, modeling_module.PreTrainedModel)
    if not is_pretrained_model and len(hooks) == len(obj._forward_hooks):
        return NotImplemented
    state = {name: value for name, value in vars(obj).items() if name != _HOOKS_INSTALLED_ATTRIBUTE}
    constructor = copyreg.__newobj__  # type: ignore[attr-defined]
    state_setter = _restore_pretrained_model if is_pretrained_model else None
    return constructor, (type(obj),), state | {"_forward_hooks": hooks}, None, None, state_setter


def _restore_pretrained_model(model: torch.nn.Module, state: dict[str, object]) -> None:
    model.__setstate__(state)
    # A model returns None for its hidden states until its class is instantiated in this process.
    with torch.device("meta"):
        type(model)(copy.deepcopy(model.config))
