"""What else happens when an optimizer's train op runs."""

from __future__ import annotations

from stepwell.graph._nodes import Node, Ref
from stepwell.graph._patterns import literal, match, source
from stepwell.graph._roles import ENTERS, SWITCHES, Roles
from stepwell.graph._training._backward import reads
from stepwell.graph._training._findings import Average, Training, Update, some
from stepwell.graph._training._updates import variable_behind
from stepwell.graph._training._values import Values

_AVERAGING = "(shadow - weight) * (1 - (Minimum(decay, (1 + step) / (10 + step)) | decay))"


class TrainOps:
    def __init__(
        self, roles: Roles, writers: dict[str, list[Node]], updates: dict[str, list[Update]]
    ) -> None:
        self._roles, self._graph = roles, roles.graph
        self._targets = {node.name: name for name, nodes in writers.items() for node in nodes}
        self._known = {n.name for each in updates.values() for u in each for n in u.nodes}
        self._after = {
            name: roles.downstream(update.nodes[-1].name for update in each)
            for name, each in updates.items()
        }
        # The script's train op is unknown, so take all that is grouped with the optimizer's.
        self.writes = {
            name: [each for each in self._targets if each in reached]
            for name, after in self._after.items()
            for reached in [self._graph.ancestors(after)]
        }
        self._increments = {
            write: self._owner(write)
            for write, target in self._targets.items()
            if self._adds_one(self._graph[write], target)
        }
        # For each counter, the optimizer of each node that adds one to it, if it has any.
        self.counters: dict[str, list[str | None]] = {}
        for write, owner in self._increments.items():
            self.counters.setdefault(self._targets[write], []).append(owner)

    def advanced_by(self, name: str) -> list[str]:
        """The counters that an optimizer adds one to. A module sees to the model's own."""
        return [
            self._targets[write]
            for write, owner in self._increments.items()
            if owner == name and not self._roles.is_models(write)
        ]

    def moving(self) -> set[str]:
        """The variables that a train op changes."""
        return {self._targets[write] for writes in self.writes.values() for write in writes}

    def set_by_script(self) -> set[str]:
        """The variables that something writes, other than their initializers and savers."""
        return {
            target
            for write, target in self._targets.items()
            if not write.startswith((f"{target}/", "save/", "save_")) and not self._restores(write)
        }

    def unexplained(self) -> dict[str, str]:
        """The writes to weights that are no part of a known optimizer's train op, with targets."""
        explained = self._known.union(*self.writes.values())
        return {
            write: target
            for write, target in self._targets.items()
            if target in self._roles.trainable and write not in explained
        }

    def check_writes(self, training: Training) -> None:
        graph, own = self._graph, set(training.variables)
        slots = {slot for update in training.updates for slot in update.slots.values()}
        extra = [
            write
            for write in self.writes[training.name]
            if write not in self._known and self._is_lost(write, own | slots)
        ]
        if extra:
            targets = some(self._targets[write] for write in extra)
            training.refuse(f"its train op also assigns to {targets}, in {graph[extra[0]]!r}")
        if any(self._is_conditional(update.nodes[-1].inputs[0]) for update in training.updates):
            training.refuse("it runs inside a tf.cond or a loop, so perhaps not once in each step")
        separate = [
            write
            for write, target in self.unexplained().items()
            if target in own and reads(graph, graph[write].inputs[-1].node, target)
        ]
        if separate:
            training.note(f"the script may also have run {some(separate)}, to alter the weights")

    def read_average(self, training: Training, values: Values) -> str | None:
        """Find a moving average of its weights. Return the counter that its warm-up reads."""
        graph, forms, shadows = self._graph, set(), {}
        for write, shadow in self._targets.items():
            node = graph[write]
            found = node.op.startswith("AssignSub") and match(graph, _AVERAGING, node.inputs[-1])
            if not found or variable_behind(graph, found["shadow"]) != shadow:
                continue
            if (weight := variable_behind(graph, found["weight"])) in training.variables:
                counter = found["step"].node if "step" in found else None
                forms.add((values.number(found["decay"], training), counter))
                shadows[weight] = shadow
        if not forms:
            return None
        decay, counter = forms.pop()
        if forms or decay is None or not 0 <= decay <= 1:
            training.refuse("the averages of its weights have no one fixed decay", "ema_decay")
            return None
        training.average = Average(decay, counter is not None, shadows)
        needed = graph.ancestors((Ref.parse(loss).node for loss in training.losses), controls=False)
        if used := [shadow for shadow in shadows.values() if shadow in needed]:
            training.refuse(f"its loss reads {some(used)}, which would no longer be updated")
        return counter

    def _is_lost(self, write: str, own: set[str]) -> bool:
        """Whether neither a module nor the optimizer makes this write."""
        target = self._targets[write]
        if target in own:
            return True
        is_weight = target in self._roles.trainable and target not in self.counters
        return is_weight and not self._roles.is_models(write)

    def _is_conditional(self, ref: Ref) -> bool:
        return self._graph[ref].op in SWITCHES | ENTERS

    def _adds_one(self, node: Node, target: str) -> bool:
        if node.op.startswith("AssignAdd"):
            return literal(self._graph, node.inputs[-1]) == 1
        found = node.op.startswith("Assign") and match(self._graph, "old + 1", node.inputs[-1])
        return bool(found and found["old"].node == target)

    def _owner(self, write: str) -> str | None:
        owners = [name for name, after in self._after.items() if write in after]
        owners = owners or [name for name, writes in self.writes.items() if write in writes]
        return owners[-1] if owners else None

    def _restores(self, write: str) -> bool:
        value = source(self._graph, self._graph[write].inputs[-1])
        return self._graph[value].op.startswith("Restore")
