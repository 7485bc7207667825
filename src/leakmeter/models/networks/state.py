"""Preserving and fingerprinting torch state: module modes, random generators and weights.

This module needs only the [torch] extra. Import it only where torch is known to be installed.
"""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


@contextmanager
def use_module_mode(network: Any, *, training: bool = False) -> Iterator[None]:
    """Set `network` to training or evaluation mode, and restore each submodule's mode on exit."""
    modes = {module: module.training for module in network.modules()}
    if any(mode != training for mode in modes.values()):
        network.train(training)
    try:
        yield
    finally:
        for module, mode in modes.items():
            if module.training != mode:  # Setting an attribute of a module is slow.
                module.training = mode


@contextmanager
def fork_torch_rng(seed: int | None = None) -> Iterator[None]:
    """Apply `seed`, if given, and restore the user's CPU and GPU random generators on exit."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    devices = range(torch.accelerator.device_count() if accelerator else 0)
    with torch.random.fork_rng(devices, device_type=accelerator.type if accelerator else "cuda"):
        if seed is not None:
            torch.manual_seed(seed)
        yield


def compute_weights_fingerprint(network: Any, settings: str) -> str:
    """Return the SHA-256 of the weights and of `settings`, all else that determines the outputs."""
    from accelerate.utils import align_module_device  # Not part of the [torch] extra.

    digest = hashlib.sha256(settings.encode())
    for module in network.modules():
        with align_module_device(module):  # Loads offloaded weights.
            # A non-persistent buffer, such as a rotary table, may change with use.
            buffers = (
                buffer
                for name, buffer in module.named_buffers(recurse=False)
                if name not in module._non_persistent_buffers_set
            )
            for tensor in (*module.parameters(recurse=False), *buffers):
                digest.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy())
    return digest.hexdigest()
