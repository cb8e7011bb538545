"""Reads the answers that come with each public model."""

import numpy as np
import torch


def value(case, described):
    """An input or an answer. Of an answer with a stride, only every so many elements are known."""
    if "strings" in described:
        items = [each.encode("latin-1") for each in described["strings"]]
        return np.array(items, object).reshape(described["shape"])
    if "uniform" in described:
        random = np.random.RandomState(described["seed"])
        drawn = random.uniform(*described["uniform"], described["shape"])
        return torch.from_numpy(np.asarray(drawn).astype(described["dtype"]))
    with np.load(case / "expected.npz") as arrays:
        return torch.from_numpy(arrays[described["array"]])


def values(case, described):
    return {name: value(case, each) for name, each in described.items()}


def assert_matches(actual, case, described, tolerance):
    """`tolerance` is a fraction of the largest expected magnitude."""
    wanted = value(case, described)
    assert list(actual.shape) == described["shape"]
    if isinstance(wanted, np.ndarray):
        assert actual.tolist() == wanted.tolist()
        return
    actual = actual.detach().to_dense().reshape(-1)[:: described.get("stride", 1)]
    limit = tolerance * wanted.abs().max().item() if wanted.is_floating_point() else 0
    torch.testing.assert_close(actual, wanted.reshape(-1), rtol=0, atol=limit)
