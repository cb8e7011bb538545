"""Calls of TensorFlow's ops, a module for each family. Each has a generator, `cases()`."""

from typing import NamedTuple

import numpy as np

generator = np.random.RandomState(0)  # is seeded anew for each family
nan, inf = float("nan"), float("inf")


class Case(NamedTuple):
    op: str
    inputs: tuple
    attributes: dict
    options: dict


class Several(list):
    """The tensors of an input that is a list of them, such as AddN's."""


class Quantized(NamedTuple):
    """Integers that TensorFlow is to take for one of its quantised types."""

    dtype: str
    levels: np.ndarray


def case(op, *inputs, **attributes):
    """Inputs are arrays, or Python values that become float32 and int32.

    These keywords are no attributes:
    - fails: TensorFlow must refuse the call, and so must we.
    - gradients: False to record none, or the positions of the only inputs to record them for.
    - ports: the only outputs to compare and to differentiate.
    - values: False to compare only dtypes and shapes, as for a random op.
    - tolerance: relative and absolute, in place of the dtype's own.
    - producer: the graph's version, for an op that later versions refuse.
    - release: 2 for a call that TensorFlow 2 is to answer.
    """
    names = {"fails", "gradients", "ports", "values", "tolerance", "producer", "release"}
    names &= set(attributes)
    options = {name: attributes.pop(name) for name in sorted(names)}
    return Case(op, inputs, attributes, options)


def normal(*shape, dtype=np.float32):
    return np.asarray(generator.standard_normal(shape), dtype)


def uniform(low, high, *shape, dtype=np.float32):
    return np.asarray(generator.uniform(low, high, shape), dtype)


def integers(low, high, *shape, dtype=np.int32):
    return np.asarray(generator.randint(low, high, shape), dtype)


def texts(given):
    """An array of `bytes`, from strings in lists."""
    items = [x.encode() if isinstance(x, str) else x for x in np.array(given, object).flat]
    return np.array(items, object).reshape(np.array(given, object).shape)


TEXTS = texts(["cat", "", "Grüße", "東京", "a b\0", "İI"])
