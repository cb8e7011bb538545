"""Opens the folders that `record_estimators` and `record_saved_models` made with TensorFlow."""

import functools
import tarfile

import numpy as np
import torch

from tests.helpers import lasting_folder
from tests.oracle import ANSWERS

ESTIMATORS = [
    *(f"1/{name}" for name in ("linear", "dnn", "combined", "one_shot", "parsed_late", "padded")),
    *(f"2/{name}" for name in ("combined", "linear_v2", "one_shot")),
]
SAVED_MODELS = [
    *(f"2.0/{name}" for name in ("tuned", "two_heads", "dropout", "recurrent", "own_flag")),
    *(f"2.15/{name}" for name in ("tuned", "two_heads", "dropout", "recurrent", "text")),
    *(f"current/{name}" for name in ("tuned", "own_flag", "gradients", "text", "tables", "lists")),
]


@functools.cache
def _unpacked(archive_name):
    folder = lasting_folder("stepwell-models-")
    with tarfile.open(ANSWERS / f"{archive_name}.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder


def estimator(case):
    """The folder of a case such as "1/linear". Leave it as it is: the tests share it."""
    release, name = case.split("/")
    return _unpacked(f"estimators_{release}") / name


def saved_model(case):
    release, name = case.split("/")
    return _unpacked(f"saved_models_{release}") / name


def answer(folder, kind=None):
    """A folder's recorded arrays: all, or those whose keys start with `kind` and a colon."""
    with np.load(folder / "answer.npz") as arrays:
        return {
            key.removeprefix(f"{kind}:"): _value(arrays[key])
            for key in arrays
            if kind is None or key.startswith(f"{kind}:")
        }


def _value(array):
    return array.astype(object) if array.dtype.kind == "S" else torch.from_numpy(array)


def assert_close(actual, wanted, tolerance=1e-5):
    """Compares dicts of tensors and of strings."""
    assert actual.keys() == wanted.keys()
    for key, value in wanted.items():
        if isinstance(value, np.ndarray):
            assert actual[key].tolist() == value.tolist(), key
        else:
            torch.testing.assert_close(
                actual[key].to_dense(),
                value,
                rtol=tolerance,
                atol=tolerance,
                msg=lambda text: f"{key}: {text}",  # noqa: B023
            )
