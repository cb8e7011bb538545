"""What each variable of a graph is for, and which of the writes to them belong to the model."""

from __future__ import annotations

import functools
import re
from collections.abc import Container, Iterable
from typing import Any

import torch
from google.protobuf.message import DecodeError

from stepwell.formats.protos.graph import VariableDef
from stepwell.graph._functions import inlined
from stepwell.graph._nodes import Graph, Node, Ref
from stepwell.graph._ops.variables import WRITES
from stepwell.graph._saved_objects import SavedObjects

VARIABLES = frozenset({"Variable", "VariableV2", "VarHandleOp"})
TABLES = frozenset(
    f"{kind}{version}"
    for kind in (
        "HashTable",
        "MutableHashTable",
        "MutableHashTableOfTensors",
        "MutableDenseHashTable",
    )
    for version in ("", "V2")
)
SWITCHES = frozenset({"Switch", "RefSwitch"})
ENTERS = frozenset({"Enter", "RefEnter"})
IDENTITIES = frozenset({"Identity", "RefIdentity"})
READS = frozenset({"ReadVariableOp", "Snapshot"})

_HAND_ON = {"NoOp", "Merge", "Add", "AddV2", "AddN", "Const", *IDENTITIES, *READS, *WRITES}
_APPLY = re.compile(r"(Resource)?(Sparse)?Apply[A-Z]")
_GRADIENT = re.compile(r"(^|/)gradients(_\d+)?/")
_POWER = re.compile(r"(^|/)beta[12]_power(_\d+)?$")
_STEP = re.compile(r"(^|/)global_step$")
_AVERAGE = "/ExponentialMovingAverage"


class Roles:
    """The variables' roles. `updates` are the model's writes; `training` waits for an optimizer."""

    def __init__(self, meta: Any, in_training: bool = False) -> None:
        self.meta, self._in_training = meta, in_training
        self._objects = objects = SavedObjects(meta)
        self.is_object_based = bool(objects.objects)  # as TensorFlow 2's SavedModels are
        self.graph = graph = Graph(*inlined(meta, objects, training=in_training))
        self.tables = {node.name for node in graph if node.op in TABLES}
        self.variables = {node.name: node for node in graph if node.op in VARIABLES}
        self.definitions = {
            Ref.parse(each.variable_name).node: each
            for key in ("local_variables", "trainable_variables", "variables")
            for each in self._definitions(key)
        }
        self.targets = {
            node.name: target
            for node in graph
            if node.op in WRITES and node.inputs and (target := self.variable_of(node.inputs[0]))
        }
        applies = [node for node in graph if _APPLY.match(node.op) and node.inputs]
        from_gradients = self.downstream(filter(_GRADIENT.search, graph.nodes), controls=False)
        by_hand = [name for name in self.targets if name in from_gradients]
        self.slots = self._slots(applies) | (objects.slots() & self.variables.keys())
        self.trainable = self._trainable(applies, {self.targets[name] for name in by_hand})
        self.slots |= {self.targets[name] for name in by_hand}
        self.slots -= self.trainable

        optimizers = {node.name for node in applies}.union(by_hand)
        self.has_optimizer = bool(optimizers) and not self.is_object_based
        after = self.downstream(optimizers)
        self.steps = self._steps(after)
        theirs = optimizers | {
            name
            for name, target in self.targets.items()
            if target in self.slots
            or target in self.steps
            # The second is a decoupled weight decay, which comes just before the update.
            or (target in self.trainable and (name in after or f"/update_{target}/" in name))
            or self._averages_a_weight(graph[name])
        }
        self.training = self.downstream(theirs)
        self._theirs = theirs
        self.updates = self._updates(optimizers, after)
        # Initializers and savers write every variable, but only a NoOp ever waits for them.
        awaited = (name for name in self.targets if self.is_models(name) and self._is_used(name))
        self.changing = {self.targets[name] for name in [*self.updates, *awaited]}

    def __deepcopy__(self, memo: dict[int, Any]) -> Roles:
        return self  # it never changes

    def __reduce__(self) -> tuple[Any, ...]:
        return Roles, (self.meta, self._in_training)

    @functools.cached_property
    def for_training(self) -> Roles | None:
        """The same graph with a SavedModel's functions for training, if it has any."""
        return Roles(self.meta, True) if self._objects.training_functions else None

    def variable_of(self, ref: Ref, through: Container[str] = IDENTITIES) -> str | None:
        """The variable that this tensor is a reference to."""
        for _ in self.graph.nodes:  # bounds a cycle
            node = self.graph[ref]
            if node.op in VARIABLES:
                return node.name
            passes = node.op in through or node.op in SWITCHES or node.op in ENTERS
            if not node.inputs or not (passes or (node.op in WRITES and through)):
                break
            ref = node.inputs[0]
        return None

    def is_models(self, write: str) -> bool:
        return write not in self._theirs

    def collection(self, key: str) -> list[str]:
        """The names of the nodes in one of the graph's collections."""
        if key not in self.meta.collection_def:
            return []
        names = [*self.meta.collection_def[key].node_list.value]
        names += [each.variable_name for each in self._definitions(key)]
        return [name for each in names if (name := Ref.parse(each).node) in self.graph.nodes]

    def _definitions(self, key: str) -> list[Any]:
        if key not in self.meta.collection_def:
            return []
        try:
            return list(map(VariableDef.FromString, self.meta.collection_def[key].bytes_list.value))
        except DecodeError:
            return []

    def _slots(self, applies: list[Node]) -> set[str]:
        """An update takes its slots by reference, and its settings by value."""
        slots = {self.variable_of(ref, ()) for node in applies for ref in node.inputs[1:]}
        return {name for name in self.variables if name in slots or _POWER.search(name)}

    def _trainable(self, applies: list[Node], by_hand: set[str]) -> set[str]:
        updated = {name for node in applies if (name := self.variable_of(node.inputs[0]))}
        if self.is_object_based:
            names = self._objects.trainable()
        elif self.definitions or self.collection("variables"):
            names = updated.union(self.collection("trainable_variables"))
        elif updated or by_hand:  # a bare GraphDef has no collections
            owners = tuple(f"/{name}" for name in by_hand)  # a slot is named after its weight
            names = updated | {
                n for n in by_hand if not f"/{n}".rpartition("/")[0].endswith(owners)
            }
        else:
            averaged = (name for name in self.targets if "Sub" in self.graph[name].op)
            names = {*self.variables} - self.slots - {self.targets[name] for name in averaged}
            names -= {n for n in self.variables if n.endswith(("moving_mean", "moving_variance"))}
        return {
            name
            for name, node in self.variables.items()
            if name in names
            and isinstance(dtype := node.get("dtype"), torch.dtype)
            and (dtype.is_floating_point or dtype.is_complex)
        }

    def _steps(self, after: set[str]) -> set[str]:
        """The global step, and whatever else `minimize` was given to count in."""
        steps = {*self.collection("global_step"), *filter(_STEP.search, self.variables)}
        for name, target in self.targets.items():
            node = self.graph[name]
            counts = node.op.startswith("AssignAdd") and self.graph[node.inputs[-1]].op == "Const"
            if counts and name in after:
                steps.add(target)
        return steps & self.variables.keys()

    def _averages_a_weight(self, write: Node) -> bool:
        """Whether a write is `average -= (average - weight) * rate`."""
        target = self.targets[write.name]
        if target.endswith(_AVERAGE) and target.removesuffix(_AVERAGE) in self.trainable:
            return True
        product = self.graph[write.inputs[-1]]
        if not write.op.startswith("AssignSub") or product.op != "Mul":
            return False
        for difference in (self.graph[ref] for ref in product.inputs):
            read = [self.variable_of(ref, IDENTITIES | READS) for ref in difference.inputs]
            if difference.op == "Sub" and read[:1] == [target] and read[-1] in self.trainable:
                return True
        return False

    def _updates(self, optimizers: set[str], after: set[str]) -> list[str]:
        groups = (name for name in after if self.graph[name].op in ("NoOp", "Identity"))
        roots = [*self.collection("update_ops"), *self.collection("train_op"), *optimizers, *groups]
        reached = self.graph.ancestors(roots)
        found = [name for name in self.targets if name in reached and self.is_models(name)]
        collected = self.graph.ancestors(self.collection("update_ops"), controls=False)
        return [n for n in found if n in collected or not self._is_inline(n, optimizers)]

    def _is_inline(self, write: str, optimizers: set[str]) -> bool:
        """Whether a layer waits for it, and only some optimizers do: then it runs with the layer.

        A GAN's generator step must not move the critic's averages for the real images.
        """
        waiting, seen = [write], {write}
        while waiting:
            for node in self.graph.readers(waiting.pop()):
                if node.name in self.training or node.name in seen or _GRADIENT.search(node.name):
                    continue
                if node.op not in _HAND_ON and not node.op.endswith("Summary"):
                    return not optimizers <= self.downstream([write])
                seen.add(node.name)
                waiting.append(node.name)
        return False

    def _is_used(self, write: str) -> bool:
        if write == f"{self.targets[write]}/Assign":  # others' initializers may wait for this one
            return False
        waiting = self.downstream([write]) - {write}
        return any(self.graph[name].op != "NoOp" for name in waiting)

    def downstream(self, names: Iterable[str], *, controls: bool = True) -> set[str]:
        found = set(names)
        waiting = list(found)
        while waiting:
            name = waiting.pop()
            for reader in self.graph.readers(name):
                if reader.name not in found and (
                    controls or any(ref.node == name for ref in reader.inputs)
                ):
                    found.add(reader.name)
                    waiting.append(reader.name)
        return found
