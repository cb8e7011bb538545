"""Needs `torch.utils._pytree`."""

import collections

import torch

from stepwell._compat import pytree

Pair = collections.namedtuple("Pair", "x y")


def test_containers_are_walked_in_order_and_keep_their_types():
    tree = {"b": Pair(1, "two"), "a": [3, (4,)]}
    leaves, structure = pytree.tree_flatten(tree)
    assert leaves == pytree.tree_leaves(tree) == [1, "two", 3, 4]
    assert pytree.tree_unflatten(leaves, structure) == tree
    assert pytree.tree_map(str, tree) == {"b": Pair("1", "two"), "a": ["3", ("4",)]}
    assert pytree.tree_leaves(tree, is_leaf=lambda x: isinstance(x, Pair))[0] is tree["b"]


def test_only_tensors_can_be_mapped():
    assert pytree.tree_map_only(torch.Tensor, len, Pair(torch.ones(3), "a")) == Pair(3, "a")
