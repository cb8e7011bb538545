"""Restores an object-based checkpoint by walking its graph and the live objects together."""

from __future__ import annotations

import copy
import functools
import json
import logging
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from google.protobuf.message import DecodeError
from torch import Tensor
from torch.nn.parameter import is_lazy

from stepwell.checkpoint import _tree
from stepwell.checkpoint._tensorflow import TensorFlowReader
from stepwell.errors import CheckpointError
from stepwell.formats.protos.trackable import OBJECT_GRAPH_KEY, TrackableObjectGraph
from stepwell.v1._optimizers.adam_powers import EXACT_COUNT, POWERS, AdamLike
from stepwell.v1._optimizers.base import Optimizer
from stepwell.v1._saving.object_graph import (
    STATE,
    VALUE,
    WEIGHTED_LAYER,
    Edge,
    Trackable,
    batch_count_of,
    beside,
    edges_of,
    has_state_dict,
    saveables_among,
    walk,
)
from stepwell.v1._saving.saveables import BATCH_COUNT, Saveable, assign, check_ready, one_number

# The slots of Keras's optimizers that mean what ours do. Its momentum has the rate multiplied in.
_KERAS_SLOTS = {"m", "v", "accumulator"}
_KERAS_COUNT = "iter"


def read_graph(reader: TensorFlowReader) -> Sequence[Any]:
    """The nodes, whose references to one another are all in range."""
    if OBJECT_GRAPH_KEY not in reader.shapes:
        raise CheckpointError(f"{reader.path} is a name-based checkpoint. Restore it with Saver.")
    try:
        encoded = reader.read(OBJECT_GRAPH_KEY)
        nodes = TrackableObjectGraph.FromString(encoded if type(encoded) is bytes else b"").nodes
    except DecodeError:
        nodes = []
    numbers = [child.node_id for node in nodes for child in node.children]
    for slot in (slot for node in nodes for slot in node.slot_variables):
        numbers += [slot.original_variable_node_id, slot.slot_variable_node_id]
    if not all(0 <= number < len(nodes) for number in [0, *numbers]):
        raise CheckpointError(f"{reader.path} is damaged: its graph of objects cannot be read.")
    return list(nodes)


class Restoration:
    """Outlives `restore`, so that an object which is added later still gets its value."""

    def __init__(self, reader: TensorFlowReader, root: Trackable) -> None:
        self.reader, self.nodes = reader, read_graph(reader)
        self.keys = {
            number: each.checkpoint_key
            for number, node in enumerate(self.nodes)
            for each in node.attributes
            if each.name == VALUE or not (each.optional_restore or "CONFIG_JSON" in each.name)
        }
        self.keys |= {
            number: key
            for number in range(len(self.nodes))
            if (key := beside(number, STATE)) in reader.shapes
        }
        self.unused = dict(self.keys)
        self.matched: dict[int, Any] = {}  # the tensors, optimizers and the like, by id
        self.variables: list[tuple[int, Saveable]] = []
        self.optimizers: list[tuple[int, Optimizer]] = []
        pairs: list[tuple[Any, int]] = [(root, 0)]
        if "root" not in self.children(0):  # TensorFlow 2's way to restore a model's own file
            pairs += [(edge.target, 0) for edge in edges_of(root) if edge.name == "root"]
        _Match(self, root, pairs).apply()
        self.report = weakref.finalize(self, _report, self.reader.path, self.unused)

    def add(self, edges: list[Edge], node: int) -> None:
        """Restore what was just added to the object of `node`. A value is given out only once."""
        if self.unused and (pairs := self.pairs(edges, node)):
            _Match(self, [each for each, _ in pairs], pairs).apply()

    def children(self, node: int) -> dict[str, int]:
        return {child.local_name: child.node_id for child in self.nodes[node].children}

    def pairs(self, edges: list[Edge], node: int) -> list[tuple[Any, int]]:
        saved = self.children(node)
        numbered = [edge for edge in edges if "".join(edge.aliases).startswith(WEIGHTED_LAYER)]
        if numbered and "_functional" in saved:
            saved = self._weighted_layers(saved["_functional"])
        if len(numbered) != sum(name.startswith(WEIGHTED_LAYER) for name in saved):
            saved = {k: v for k, v in saved.items() if not (numbered and WEIGHTED_LAYER in k)}
        pairs = []
        for name, target, aliases in edges:
            # A position among all layers says less than one among those with weights.
            names = (*aliases, name) if name.isdigit() else (name, *aliases)
            pairs += [(target, saved[each]) for each in names if each in saved][:1]
        return pairs

    def _weighted_layers(self, functional: int) -> dict[str, int]:
        """Keras 3 lists all the layers of a Sequential, and no longer those with weights."""
        listing = self.children(functional).get("_operations")
        layers = [] if listing is None else self.children(listing).values()
        weighted = filter(self._has_weights, layers)
        return {f"{WEIGHTED_LAYER}{number}": layer for number, layer in enumerate(weighted)}

    def _has_weights(self, layer: int) -> bool:
        found, seen = [layer], {layer}
        for node in found:
            below = {n for name, n in self.children(node).items() if "seed_generator" not in name}
            found += below - seen
            seen |= below
        return not seen.isdisjoint(self.keys)


class _Match:
    """Reads and checks all that some objects get, before any of them changes."""

    def __init__(self, restoration: Restoration, root: Any, pairs: list[tuple[Any, int]]) -> None:
        self._of, self._read = restoration, restoration.reader.read
        self._problems: list[str] = []
        self._changes: list[Callable[[], object]] = []  # which cannot fail
        self._states: list[tuple[Any, Any]] = []
        self._used: set[int] = set()
        self._matched: dict[int, Any] = {}
        self._variables: list[tuple[int, Saveable]] = []
        self._optimizers: list[tuple[int, Optimizer]] = []
        self._saveables = saveables_among([each for _, each in walk(root)])
        pairs, seen = list(pairs), set(restoration.matched)
        with torch.inference_mode(False):
            for each, node in pairs:
                if id(each) not in seen:
                    seen.add(id(each))
                    self._try(node, self._take, each, node)
                    pairs += restoration.pairs(edges_of(each), node)
            for node, optimizer in restoration.optimizers:
                self._slots(optimizer, node, self._variables)
            for node, optimizer in self._optimizers:
                self._slots(optimizer, node, restoration.variables + self._variables)
                self._try(node, self._count, optimizer, node)

    def apply(self) -> None:
        if self._problems:
            heading = f"{self._of.reader.path} does not fit; nothing changed:"
            raise CheckpointError("\n  ".join([heading, *self._problems]))
        self._load_states()
        for change in self._changes:
            change()
        torch.clear_autocast_cache()
        for node in self._used:
            self._of.unused.pop(node, None)
        self._of.matched |= self._matched
        self._of.variables += self._variables
        self._of.optimizers += self._optimizers

    def _try(self, node: int, function: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return function(*arguments)
        except ValueError as error:
            self._problems.append(f"{self._of.keys.get(node, f'Object {node}')} {error}")
            return None

    def _later(self, function: Callable[..., object], *arguments: Any) -> None:
        self._changes.append(functools.partial(function, *arguments))

    def _value(self, node: int) -> Any:
        if node not in self._of.keys:
            raise ValueError("has no value in the checkpoint")
        self._used.add(node)
        return self._read(self._of.keys[node])

    def _take(self, each: Any, node: int) -> None:
        key = self._of.unused.get(node)
        if isinstance(each, Trackable):
            self._later(setattr, each, "_pending", (self._of, node))
            each._expect(self._of.children(node))
        elif isinstance(each, Optimizer) and node not in dict(self._of.optimizers):
            self._matched[id(each)] = each
            self._optimizers += [(node, each)] if each._slot_names() or each._own else []
        elif isinstance(each, Tensor) and key:
            if is_lazy(each):
                raise ValueError("belongs to a lazy layer. Run one forward pass first.")
            check_ready("it", each, saving=False)
            saveable = self._saveables.get(each, Saveable(each))  # a save_counter is new
            self._later(assign, each, saveable.from_file(self._value(node)))
            self._matched[id(each)] = each
            self._variables.append((node, saveable))
        elif has_state_dict(each) and key == beside(node, STATE):
            try:
                tree = json.loads(self._value(node))
                state = _tree.decode(tree, lambda reference: self._read(reference["key"]))
            except (KeyError, TypeError, AttributeError) as error:
                raise ValueError(f"is damaged: {error!r}") from None
            self._states.append((each, state))
            self._matched[id(each)] = each
        elif (key := beside(node, BATCH_COUNT)) in self._of.reader.shapes:
            if (count := batch_count_of(each)) is None:
                return
            self._later(assign, count, Saveable(count).from_file(self._read(key)))

    def _slots(
        self, optimizer: Optimizer, node: int, variables: list[tuple[int, Saveable]]
    ) -> None:
        is_keras = _KERAS_COUNT in self._of.children(node)
        saved = {
            (each.original_variable_node_id, each.slot_name): each.slot_variable_node_id
            for each in self._of.nodes[node].slot_variables
            if not is_keras or each.slot_name in _KERAS_SLOTS
        }
        if optimizer._own is not None:  # whose slots are not known before its first step
            by_node = dict(variables)
            for (variable, name), slot in saved.items():
                if variable in by_node:
                    value = self._try(slot, self._slot, by_node[variable], slot)
                    self._later(optimizer._own.restore, by_node[variable].tensor, name, value)
            return
        for variable, saveable in variables:
            slots = [saved.get((variable, name), -1) for name in optimizer._slots_in_use()]
            if -1 not in slots:
                values = [self._try(slot, self._slot, saveable, slot) for slot in slots]
                self._later(optimizer._keep, saveable.tensor, values)
            elif optimizer._kept(saveable.tensor):
                self._later(optimizer._keep, saveable.tensor, None)

    def _slot(self, saveable: Saveable, node: int) -> Tensor:
        return saveable.from_file(self._value(node), is_slot=True)

    def _count(self, optimizer: Optimizer, node: int) -> None:
        if optimizer._own is not None:
            for name, child in self._of.children(node).items():
                if child in self._of.keys:
                    self._later(optimizer._own.restore, None, name, self._value(child))
        if not isinstance(optimizer, AdamLike):
            return
        saved, exact = self._of.children(node), None
        powers = [one_number(self._value(saved[name])) for name in POWERS if name in saved]
        if (key := beside(node, EXACT_COUNT)) in self._of.reader.shapes:
            exact = one_number(self._read(key), whole=True)
        elif _KERAS_COUNT in saved and self._of.nodes[node].slot_variables:
            exact = one_number(self._value(saved[_KERAS_COUNT]), whole=True)
        self._later(optimizer._set_count, powers if len(powers) == len(POWERS) else [], exact)

    def _load_states(self) -> None:
        """Load the opaque states. Only that shows whether they fit, so a failure undoes it."""
        before = []
        try:
            for each, state in self._states:
                before.append((each, copy.deepcopy(each.state_dict())))
                each.load_state_dict(state)
        except Exception as error:
            for each, state in reversed(before):
                each.load_state_dict(state)
            raise CheckpointError(
                f"{self._of.reader.path} does not fit; nothing changed:\n  "
                f"{type(self._states[len(before) - 1][0]).__name__} refused its state: {error}"
            ) from error


def _report(path: str, unused: dict[int, str]) -> None:
    if unused:
        logging.getLogger("stepwell").warning(
            "%d values in %s were never restored, such as %s. If that is meant, call "
            "expect_partial() on what restore() returns.",
            *(len(unused), path, next(iter(unused.values()))),
        )
