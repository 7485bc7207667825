"""Placing a network on one or several devices, and selecting the fastest CPU matrix product."""

import copy
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import accelerate
import torch
from accelerate.utils import get_max_memory
from torch.overrides import TorchFunctionMode

from leakmeter.errors import InputError, wrap_errors
from leakmeter.models.config import TOO_LARGE_TO_FINE_TUNE_MESSAGE

# Below these sizes, converting the operands takes longer than oneDNN saves.
MIN_ONEDNN_ROW_COUNT = 32
MIN_ONEDNN_WEIGHT_COUNT = 2**17

# The rest of a device's free memory is reserved for the batches.
MAX_WEIGHT_MEMORY_FRACTION = 0.8


def use_onednn_matmul(
    device: torch.device, weights: Iterable[torch.Tensor]
) -> AbstractContextManager[Any]:
    """Return a context in which large float32 linear layers on the CPU run through oneDNN.

    On an AMD processor with AVX-512, torch's default library does not use the wide registers, and
    oneDNN computes the same products about twice as fast. Intercepting the calls slows every other
    operation, so the context has an effect only if one of `weights` is large.
    """
    has_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
    is_enabled = torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled
    has_large_weight = any(weight.numel() >= MIN_ONEDNN_WEIGHT_COUNT for weight in weights)
    return (
        _OneDnnMode()
        if device.type == "cpu" and has_avx512 and is_enabled and has_large_weight
        else nullcontext()
    )


def resolve_device(device_name: str | None) -> torch.device:
    """Return the device `device_name`, or by default the available accelerator or else the CPU."""
    if device_name is None:
        return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    with wrap_errors(
        f"The device {device_name!r} cannot be used", "Try --device cpu.", code="unusable-device"
    ):
        return torch.empty(0, device=device_name).device


def dispatch_network(network: Any, device_name: str | None) -> Any:
    """Move `network` to its device. Unless `device_name` names one GPU, it may span several."""
    device = resolve_device(device_name)
    if device.type != "cuda" or device_name not in (None, "cuda"):
        return network.to(device)
    free_bytes = {name: int(byte_count) for name, byte_count in get_max_memory().items()}
    return accelerate.dispatch_model(network, infer_device_map(network, free_bytes))


def infer_device_map(network: Any, free_bytes: Mapping[int | str, int]) -> dict[str, int | str]:
    """Assign the submodules of `network` to devices.

    Args:
        network: A Hugging Face model in main memory.
        free_bytes: The free memory of each GPU, by index, and of "cpu".

    Returns:
        An accelerate device map: the GPU with the most free memory if all weights fit on it, and
        otherwise the GPUs followed by the CPU.
    """
    max_memory = {
        device: int(MAX_WEIGHT_MEMORY_FRACTION * byte_count)
        for device, byte_count in free_bytes.items()
    }
    best_gpu = max((device for device in max_memory if device != "cpu"), key=max_memory.__getitem__)
    if (weight_bytes := network.get_memory_footprint()) <= max_memory[best_gpu]:
        return {"": best_gpu}
    # A block's residual connection needs the whole block on one device.
    block_names = {
        name
        for module in network.modules()
        for name in getattr(module, "_no_split_modules", None) or ()
    }
    # The weights are already in main memory, so any that stay there fit.
    max_memory["cpu"] = 2 * weight_bytes
    return dict(accelerate.infer_auto_device_map(network, max_memory, sorted(block_names)))


def get_execution_device(layer: Any) -> torch.device:
    """Return the device on which `layer` starts computing. Its weights may be offloaded."""
    for module in layer.modules():
        if (device := getattr(vars(module).get("_hf_hook"), "execution_device", None)) is not None:
            return torch.device(device)
    return next(layer.parameters()).device


def has_offloaded_weights(network: Any) -> bool:
    """Return whether accelerate loads some weights of `network` for each forward pass."""
    return any(weight.is_meta for weight in network.parameters())


def copy_network_for_training(network: Any) -> Any:
    """Return a deep copy of `network`.

    Raises:
        InputError: If it has offloaded weights, which training would silently leave unchanged.
    """
    if has_offloaded_weights(network):
        raise InputError(
            f"The attack {TOO_LARGE_TO_FINE_TUNE_MESSAGE}.", code="too-large-to-fine-tune"
        )
    return copy.deepcopy(network)


class _OneDnnMode(TorchFunctionMode):  # type: ignore[misc]
    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if not kwargs and function is torch.nn.functional.linear and _is_onednn_faster(*args[:2]):
            return _apply_onednn_linear(*args)
        if not kwargs and function is torch.addmm and args[0].ndim == 1:
            bias, inputs, weight = args  # GPT-2's layers, whose weights must first be transposed.
            if _is_onednn_faster(inputs, weight) and len(inputs) >= 6 * MIN_ONEDNN_ROW_COUNT:
                return _apply_onednn_linear(inputs, weight.T, bias)
        return function(*args, **kwargs or {})


def _is_onednn_faster(inputs: torch.Tensor, weight: torch.Tensor) -> bool:
    is_plain_cpu_tensor = type(weight) in (torch.Tensor, torch.nn.Parameter) and inputs.is_cpu
    is_large = (
        weight.numel() >= MIN_ONEDNN_WEIGHT_COUNT
        and inputs.numel() >= MIN_ONEDNN_ROW_COUNT * inputs.shape[-1]
    )
    return is_plain_cpu_tensor and is_large and inputs.dtype == weight.dtype == torch.float32


def _apply_onednn_linear(
    inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None
) -> torch.Tensor:
    rows = inputs.reshape(-1, inputs.shape[-1]).to_mkldnn()
    return (
        torch.nn.functional.linear(rows, weight.contiguous(), bias)
        .to_dense()
        .view(*inputs.shape[:-1], -1)
    )
