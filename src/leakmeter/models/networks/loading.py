"""Loading Hugging Face models and PEFT adapters, with remote code disabled."""

import json
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.utils import find_adapter_config_file, logging

from leakmeter.errors import InputError, format_name_list, wrap_errors
from leakmeter.models.config import ModelConfig
from leakmeter.models.networks.devices import dispatch_network, resolve_device
from leakmeter.models.sources import is_hub_name

CAUSAL_LM_AUTO_CLASS = "AutoModelForCausalLM"
PRETRAINED_SOURCE_HINT = (
    "Give a directory that save_pretrained wrote, or a name on the Hugging Face Hub."
)


def apply_requested_device_and_dtype(network: Any, config: ModelConfig) -> None:
    """Convert and move the user's in-memory `network`, but only as far as `config` requests."""
    if config.dtype:
        network.to(getattr(torch, config.dtype))
    if config.device or config.executor.is_remote:
        move_to_device(network, config)


def move_to_device(network: Any, config: ModelConfig) -> Any:
    """Move `network` to its device, or on a cluster have each worker do so on receipt."""
    if not config.executor.is_remote:
        return dispatch_network(network, config.device)
    config.executor.share_object(network, partial(dispatch_network, device_name=config.device))
    return network


def resolve_pretrained_source(source: Any) -> str:
    """Return a Hub name unchanged, and a path as absolute, so that it is not taken for one."""
    return source if is_hub_name(source) else str(Path(source).expanduser().resolve())


def load_pretrained_network(
    name: str, config: ModelConfig, select_auto_class: Callable[[Any, str], str]
) -> Any:
    """Load a model, or a PEFT adapter onto its base model.

    Args:
        name: An absolute directory path or a Hub name.
        config: The device, dtype and `trust_pickle`.
        select_auto_class: Takes the model's Hugging Face config and name, and returns the name of
            an Auto class or raises `InputError`.

    Returns:
        The network, on its device.

    Raises:
        InputError: If it cannot be loaded, lacks weights, or is an untrusted pickle.
    """

    def read_auto_class(source: str) -> str:
        network_config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
        return select_auto_class(network_config, source)

    device = (
        (config.device or "cpu") if config.executor.is_remote else resolve_device(config.device)
    )
    # On a CPU, half precision is usually slower as well as less precise.
    dtype = config.dtype or ("float32" if str(device) == "cpu" else "auto")
    if Path(name).is_dir():
        _validate_model_directory(Path(name), trust_pickle=config.trust_pickle)
    with (
        wrap_errors(
            f"The model {name} cannot be loaded", PRETRAINED_SOURCE_HINT, code="unreadable-model"
        ),
        suppress_transformers_logging(),
    ):
        if (base_name := get_adapter_base_name(name)) is None:
            return move_to_device(load_with_auto_class(read_auto_class(name), name, dtype), config)
    with (
        wrap_errors(
            f"The adapter {name} cannot be loaded onto {base_name}",
            "Correct base_model_name_or_path in its adapter_config.json.",
            code="unreadable-adapter",
        ),
        suppress_transformers_logging(),
        warnings.catch_warnings(),
    ):
        import peft

        warnings.filterwarnings("ignore", "Unable to fetch remote file")
        # peft only warns about a mismatched adapter, which would then appear to leak nothing.
        warnings.filterwarnings("error", ".*missing adapter keys")
        if (auto_class := read_auto_class(base_name)) == CAUSAL_LM_AUTO_CLASS:
            network = peft.AutoPeftModelForCausalLM.from_pretrained(name, dtype=dtype)
        else:
            network = peft.PeftModel.from_pretrained(
                load_with_auto_class(auto_class, base_name, dtype), name
            )
        return move_to_device(network, config)


def get_adapter_base_name(name: str) -> str | None:
    """Return the name of the base model if `name` is a PEFT adapter, and otherwise None."""
    config_path = find_adapter_config_file(name)
    return config_path and str(
        json.loads(Path(config_path).read_bytes())["base_model_name_or_path"]
    )


def load_with_auto_class(auto_class: str, name: str, dtype: str = "float32") -> Any:
    """Load a model in evaluation mode.

    Args:
        auto_class: The name of a transformers Auto class, such as "AutoModel".
        name: A directory path or a Hub name.
        dtype: The name of a torch dtype, or "auto".

    Returns:
        The network.

    Raises:
        InputError: If the checkpoint lacks weights, which would be initialized randomly.
    """
    with torch.random.fork_rng(devices=[]):
        network, loading_info = getattr(transformers, auto_class).from_pretrained(
            name, dtype=dtype, trust_remote_code=False, output_loading_info=True
        )
    if missing_keys := sorted(key for key in loading_info["missing_keys"] if "pooler" not in key):
        raise InputError(
            f"{name} lacks the weights {format_name_list(missing_keys, 3)}. "
            f"Check that it is a model for {auto_class}.",
            code="missing-weights",
        )
    return network.eval()


@contextmanager
def suppress_transformers_logging() -> Iterator[None]:
    """Disable the progress bars and warnings of transformers within the context."""
    verbosity, had_progress_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_progress_bars:
            logging.enable_progress_bar()


def _validate_model_directory(directory: Path, *, trust_pickle: bool) -> None:
    if not any((directory / name).exists() for name in ("config.json", "adapter_config.json")):
        raise InputError(
            f"The directory {directory} has no config.json. {PRETRAINED_SOURCE_HINT}",
            code="missing-model-config",
        )
    is_pickle = any(directory.glob("*model*.bin")) and not any(directory.glob("*.safetensors"))
    if is_pickle and not trust_pickle:
        raise InputError(
            f"The weights in {directory} are a pickle. If you trust where it came from, add "
            "--trust-pickle; or save them as safetensors.",
            code="untrusted-pickle",
        )
