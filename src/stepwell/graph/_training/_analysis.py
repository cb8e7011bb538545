"""Puts together all that a graph and its checkpoint say about their optimizers."""

from __future__ import annotations

import itertools
import posixpath
from collections import defaultdict
from typing import Any

from stepwell.graph._imported import ImportedGraph
from stepwell.graph._nodes import Ref
from stepwell.graph._patterns import as_written, literal, match, source
from stepwell.graph._roles import VARIABLES
from stepwell.graph._training import _gradients, _updates
from stepwell.graph._training._backward import Backward
from stepwell.graph._training._findings import Problem, Training, Update, some
from stepwell.graph._training._rates import RateReader
from stepwell.graph._training._train_ops import TrainOps
from stepwell.graph._training._values import Values
from stepwell.porting._slots import updates_from

_POWERS = ("beta1_power", "beta2_power")
_ACCUMULATORS = {"Adagrad": "sum"} | dict.fromkeys(
    ("Ftrl", "AdagradDA", "ProximalAdagrad"), "sum_of_squares"
)
# What reading a node raises if it lacks an input or has an attribute of the wrong type.
_MALFORMED = (RuntimeError, LookupError, TypeError, ValueError, AttributeError, ArithmeticError)


def analyse(imported: ImportedGraph) -> list[Training]:
    try:
        return _Analysis(imported).trainings()
    except _MALFORMED as error:
        return [_unreadable("train", [], error)]


def _unreadable(name: str, variables: list[str], error: Exception) -> Training:
    problem = Problem(f"its nodes cannot be read ({type(error).__name__}: {error})", fatal=True)
    return Training(name, None, variables, problems=[problem])


class _Analysis:
    def __init__(self, imported: ImportedGraph) -> None:
        self._imported, self._graph = imported, imported.graph
        writers = _updates.writers(self._graph)
        self._backward = Backward(self._graph)
        self._updates = _updates.updates(self._graph, self._backward, writers)
        self._ops = ops = TrainOps(imported.roles, writers, self._updates)
        scripted = ops.set_by_script()
        self._values = Values(
            self._graph,
            imported.value,
            counters=ops.counters.keys() | (imported.roles.steps & scripted),
            moving=ops.moving(),
            set_by_script=scripted,
        )

    def trainings(self) -> list[Training]:
        found = []
        for name, updates in self._updates.items():
            try:
                found.append(self._read(name, updates))
            except _MALFORMED as error:
                found.append(_unreadable(name, [update.variable for update in updates], error))
        for one, other in itertools.permutations(found, 2):
            self._check_sharing(one, other)
        return found + self._made_by_hand()

    def _read(self, name: str, updates: list[Update]) -> Training:
        graph, backward = self._graph, self._backward
        kinds = {update.kind for update in updates}
        kind = "LazyAdam" if kinds == {"Adam", "LazyAdam"} else some(sorted(kinds))
        training = Training(name, kind, [update.variable for update in updates], updates)
        if not _updates.is_known(kind):
            training.refuse(f"stepwell has no optimizer like {kind}", fatal=True)
            refs = [ref for update in updates for ref in update.nodes[-1].inputs]
            scopes = backward.scopes_behind(refs)
            _gradients.read_losses(training, graph, backward, scopes)
            return training
        if len(set(training.variables)) < len(updates):
            training.refuse("it updates a variable twice in each step", fatal=True)
        _gradients.read_gradients(training, graph, backward, self._values)
        if not training.losses and len(backward.scopes) == 1:  # as when gradients are accumulated
            _gradients.read_losses(training, graph, backward, backward.scopes)
        self._check_reach(training)
        training.advances = self._ops.advanced_by(name)
        self._read_settings(training)
        self._read_counts(training)
        self._read_rate(training)
        self._ops.check_writes(training)
        counter = self._ops.read_average(training, self._values)
        if counter and (counter not in training.advances or self._count(counter) != training.step):
            training.refuse(f"the decay of its averages follows {counter!r}", "ema_warmup")
        slots = [slot for update in updates for slot in update.slots.values()]
        slots += training.average.shadows.values() if training.average else []
        if unsaved := [slot for slot in slots if slot not in self._imported.restorer.entries]:
            training.note(f"the checkpoint lacks {some(unsaved)}, which start as in a new run")
        return training

    def _check_reach(self, training: Training) -> None:
        """As in A3C, where each worker's gradients are applied to a network that no loss reads."""
        needed = self._graph.ancestors((Ref.parse(n).node for n in training.losses), controls=False)
        if training.losses and needed.keys().isdisjoint(training.variables):
            training.refuse(
                f"its loss {some(training.losses)} does not depend on {some(training.variables)}, "
                "so it would move no weight. Make one of stepwell.optim's on the parameters of the "
                "loss's own module",
                fatal=True,
            )

    def _inputs(self, training: Training, role: str) -> list[Ref]:
        refs = (source(self._graph, u.inputs[role]) for u in training.updates if role in u.inputs)
        return list(dict.fromkeys(refs))

    def _read_settings(self, training: Training) -> None:
        settings: dict[str, Any] = {}
        roles = dict.fromkeys(role for update in training.updates for role in update.inputs)
        for role in (role for role in roles if role not in ("lr", "count", *_POWERS)):
            refs = self._inputs(training, role)
            numbers = [self._values.number(ref, training) for ref in refs]
            if None in numbers or len(set(numbers)) > 1:
                why = self._values.why(refs[numbers.index(None)]) if None in numbers else "varies"
                keyword = "betas" if role.startswith("beta") else role
                training.refuse(f"its {role} {why}", keyword, fatal=True)
            else:
                settings[role] = numbers[0]
        betas = [settings.pop(role) for role in ("beta1", "beta2") if role in settings]
        training.settings = {**({"betas": tuple(betas)} if betas[1:] else {}), **settings}
        first = training.updates[0]
        training.settings.update(first.flags)
        if slot := first.slots.get(_ACCUMULATORS.get(training.kind or "", "")):
            if (start := self._first_value(slot)) is not None:
                training.settings["initial_accumulator_value"] = start
            elif slot not in self._imported.restorer.entries:
                training.refuse(f"{slot!r} has no known start", "initial_accumulator_value")

    def _first_value(self, slot: str) -> float | None:
        if (ref := self._imported.restorer.initializer(slot)) is None:
            return None
        if filled := match(self._graph, "Fill(_, value)", ref):
            return literal(self._graph, filled["value"])
        node = self._graph[source(self._graph, ref)]
        return as_written(node.get("value").unique()) if node.op == "Const" else None

    def _read_counts(self, training: Training) -> None:
        imported, graph = self._imported, self._graph
        known = self._count(training.advances[0]) if training.advances else imported.step
        training.updates_made = known or 0
        for ref in self._inputs(training, "count")[:1]:  # AdagradDA's
            found = match(graph, "(step + 1) | step", ref) or {}
            if found["step"].node in training.advances:
                training.updates_made = self._count(found["step"].node)
            else:
                training.refuse(f"it counts by {found['step'].node!r}, which it does not advance")
        if powers := [ref for role in _POWERS for ref in self._inputs(training, role)[:1]]:
            training.updates_made = self._adams_count(training, powers, known)
        training.step = known or 0

    def _adams_count(self, training: Training, powers: list[Ref], step: int | None) -> int:
        keras = match(self._graph, "Pow(_, step + 1)", powers[0])
        if keras and keras["step"].node in training.advances:
            return self._count(keras["step"].node)
        if any(self._graph[ref].op not in VARIABLES for ref in powers):
            training.refuse(f"its bias correction comes from {self._graph[powers[0]]!r}")
            return step or 0
        saved = [self._imported.restorer.saved(ref.node) for ref in powers]
        if any(value is None for value in saved):
            if training.updates[0].slots["exp_avg"] in self._imported.restorer.entries:
                training.note(f"the checkpoint lacks {powers[0]}, which starts as in a new run")
            return 0
        values, betas = [float(value) for value in saved], training.settings.get("betas")
        count = updates_from(values, betas, step) if betas else step or 0
        if count is None:
            training.refuse(
                f"its saved beta powers, {values[0]:g} and {values[1]:g}, do not come from the "
                f"betas {betas}, so the bias correction would go by the step"
            )
        return step or 0 if count is None else count

    def _read_rate(self, training: Training) -> None:
        refs = self._inputs(training, "lr")
        numbers = {self._values.number(ref, training) for ref in refs}
        if len(numbers) > 1 or (None in numbers and len(refs) > 1):
            training.refuse("its learning rate differs between variables", "lr", fatal=True)
        elif None not in numbers:
            training.settings = {"lr": numbers.pop(), **training.settings}
            needed = self._values.needs(refs[0]).nodes
            if stuck := self._imported.roles.steps.intersection(needed):
                training.note(f"its learning rate never decays, as nothing advances {some(stuck)}")
        elif found := RateReader(self._graph, self._values, training).read(refs[0]):
            schedule, counter = found
            training.settings = {"lr": schedule, **training.settings}
            training.step = self._count(counter)
            self._check_pace(training, f"its learning rate is {schedule!r} at", counter)
        else:
            training.refuse(f"its learning rate {self._values.why(refs[0])}", "lr", fatal=True)

    def _check_pace(self, training: Training, subject: str, counter: str) -> None:
        """A schedule counts its optimizer's steps, so the counter must go up by one in each."""
        owners = self._ops.counters.get(counter, [None])
        others = some(owner for owner in owners if owner != training.name)
        subject = f"{subject} {counter!r}, which"
        if None in owners:
            training.refuse(f"{subject} the script could advance, at an unknown pace", "lr")
        elif owners.count(training.name) == 1 and others:
            training.conflicts.append(Problem(f"{subject} {others} advances too", "lr"))
        elif len(owners) > 1:
            training.refuse(f"{subject} is advanced in {len(owners)} places", "lr")
        elif others:
            training.note(f"{subject} {others} advances: the two are taken to step equally often")

    def _check_sharing(self, one: Training, other: Training) -> None:
        """One tf.train optimizer that made two train ops has one set of slots and powers."""
        slots = [{s for u in each.updates for s in u.slots.values()} for each in (one, other)]
        powers = [set(self._inputs(each, "beta2_power")) for each in (one, other)]
        beta = max(one.settings.get("betas", (1,)))
        if shared := sorted(slots[0] & slots[1]):
            one.conflicts.append(Problem(f"it shares {some(shared)} with {other.name}"))
        elif powers[0] & powers[1] and beta ** min(one.updates_made, 10**9) > 1e-7:
            one.conflicts.append(Problem(f"it shares its beta powers with {other.name}"))

    def _made_by_hand(self) -> list[Training]:
        """Updates that are plain assignments, as Keras and many scripts write them."""
        graph, backward = self._graph, self._backward
        groups: dict[tuple[str, ...], dict[str, str]] = defaultdict(dict)
        for write, target in self._ops.unexplained().items():
            if scopes := backward.scopes_behind(graph[write].inputs[1:]):
                groups[tuple(scopes)][write] = target
        found = []
        for key, writes in groups.items():
            name = posixpath.commonpath(map(posixpath.dirname, writes)) or next(iter(writes))
            training = Training(name, None, list(dict.fromkeys(writes.values())))
            training.refuse(
                f"its update is written out by hand, as in {graph[next(iter(writes))]!r}. Make "
                "one of stepwell.optim's on the module's parameters",
                fatal=True,
            )
            _gradients.read_losses(training, graph, backward, list(key))
            found.append(training)
        return found

    def _count(self, counter: str) -> int:
        return max(self._values.count(counter), 0)
