"""Training each tiny model once per test run, however many xdist workers use it."""

import copy

cache_directory = None
"""A directory that all workers of the run share. If None, each process trains its own models."""


def load_or_train_model(name, initial_model, train):
    """Return the result of `train()`, or a copy of `initial_model` with the same weights."""
    if cache_directory is None:
        return train()
    from filelock import FileLock
    from safetensors.torch import load_file, save_file

    path = cache_directory / f"{name}.safetensors"
    with FileLock(path.with_suffix(".lock")):
        if path.exists():
            model = copy.deepcopy(initial_model)
            model.load_state_dict(load_file(path))
            return model.eval()
        model = train()
        # Cloning separates tied weights, which safetensors refuses.
        save_file({key: tensor.clone() for key, tensor in model.state_dict().items()}, path)
        return model
