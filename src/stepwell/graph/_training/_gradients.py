"""Follows each gradient back from its update, to say what was done to it and whose it is."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from typing import NamedTuple

from stepwell.graph._nodes import Graph, Node, Ref
from stepwell.graph._patterns import SUMS, literal, match, matches, source
from stepwell.graph._training._backward import Backward, reads
from stepwell.graph._training._departures import check_custom, check_stops
from stepwell.graph._training._findings import Stage, Training, Update, some
from stepwell.graph._training._values import Values

_SCALE = "(limit * Minimum(1 / norm, inverse))"
_BY_GLOBAL_NORM = f"g * ({_SCALE} | Select(IsFinite(norm), {_SCALE}) | ({_SCALE} + (norm - norm)))"
_BY_VALUE = (
    "Maximum(Minimum(g, high), low) | Minimum(Maximum(g, low), high) | ClipByValue(g, low, high)"
)
_BY_NORM = (
    "(g * limit / Maximum(Sqrt(squares) | Select(_, Sqrt(Select(_, squares)), squares), limit))"
    " | (g * limit * Minimum(Rsqrt(squares), inverse))"
)
_LONGEST = 32  # stages; a damaged graph may have a cycle


class _Path(NamedTuple):
    stages: list[Stage]
    raw: list[Ref]  # the outputs of tf.gradients that are added up; none for zeros
    inputs: list[Ref]  # of each stage


def read_gradients(training: Training, graph: Graph, backward: Backward, values: Values) -> None:
    """Fill in the stages, the losses, and which gradients are sparse."""
    reader = _Reader(training, graph, backward, values)
    paths = {update.variable: reader.follow(update) for update in training.updates}
    training.stages = {variable: path.stages for variable, path in paths.items()}
    reader.check_norms(paths)
    scopes = reader.scopes_of(paths)
    read_losses(training, graph, backward, scopes)
    # A problem that a keyword settles explains no gap, and must not hide one.
    for scope in scopes if all(each.keyword for each in training.problems) else ():
        check_stops(training, graph, backward, scope)
    if len(scopes) > 1 and not training.problems:
        training.note(f"it has {len(scopes)} towers: minimise the sum of {some(training.losses)}")
    for update in training.updates:
        if update.rows is not None:
            _read_rows(training, graph, update.variable, update.rows)


def _read_rows(training: Training, graph: Graph, variable: str, rows: Ref) -> None:
    if unique := match(graph, "Unique(rows)", rows):
        rows = unique["rows"]
    elif training.kind != "GradientDescent":
        training.note(f"repeated rows in {variable}'s gradient are added up, as in later releases")
    # Older releases added a dense gradient to a sparse one as slices that have every row.
    node = graph[source(graph, rows)]
    joined = node.inputs if node.op in ("Concat", "ConcatV2") else []
    if not any(graph[source(graph, ref)].op == "Range" for ref in joined):
        training.sparse.append(variable)
    elif any(stage.kind != "multiplier" for stage in training.stages[variable]):
        training.note(f"{variable}'s gradient is clipped whole, not in a sparse and a dense part")


def read_losses(training: Training, graph: Graph, backward: Backward, scopes: list[str]) -> None:
    for scope in scopes:
        origin = backward.origin(scope)
        training.losses += map(str, origin.losses)
        if origin.problem:
            training.refuse(origin.problem)
        elif not origin.scalar:
            training.note(
                f"{some(origin.losses)} may not be a scalar, and TensorFlow minimised its sum: "
                "use loss.sum()"
            )
        elif len(origin.losses) > 1:
            training.note(f"it has several losses: minimise the sum of {some(origin.losses)}")
    check_custom(training, graph)


class _Reader:
    def __init__(
        self, training: Training, graph: Graph, backward: Backward, values: Values
    ) -> None:
        self._training, self._graph, self._backward = training, graph, backward
        self._values = values
        self._unknown: dict[str, Ref] = {}  # by variable, where its path was lost

    def follow(self, update: Update) -> _Path:
        graph, path, ref = self._graph, _Path([], [], []), update.gradient
        if merged := match(graph, "UnsortedSegmentSum(g, Unique(_))", ref):
            ref = merged["g"]
        for _ in range(_LONGEST):
            ref = source(graph, ref)
            if self._is_zero(ref):
                return _Path([], [], [])
            if total := self._total(ref):
                raw, factor = total
                if factor != 1:
                    path.stages.insert(0, Stage("multiplier", factor))
                    path.inputs.insert(0, ref)
                return path._replace(raw=raw)
            if not (found := self._clipping(ref, update.variable) or self._multiplier(ref)):
                break
            stage, ref = found
            path.stages.insert(0, stage)
            path.inputs.insert(0, ref)
        self._unknown[update.variable] = ref
        return path

    def check_norms(self, paths: dict[str, _Path]) -> None:
        """A global norm must be that of the very gradients which it scales."""
        scaled: dict[str, Counter[Ref]] = defaultdict(Counter)
        for path in paths.values():
            for stage, ref in zip(path.stages, path.inputs, strict=True):
                if stage.group:
                    scaled[stage.group][ref] += 1
        for norm, refs in scaled.items():
            members = self._members(Ref.parse(norm))
            if members is None or refs != Counter(m for m in members if not self._is_zero(m)):
                self._training.refuse(
                    f"its gradients are clipped by {norm!r}, which is not their own global norm",
                    "clip_norm",
                )

    def scopes_of(self, paths: dict[str, _Path]) -> list[str]:
        graph, backward, refuse = self._graph, self._backward, self._training.refuse
        refs = [*self._unknown.values(), *(ref for path in paths.values() for ref in path.raw)]
        scopes = backward.scopes_behind(refs)
        if self._unknown:
            node = graph[next(iter(self._unknown.values()))]
            how = "is altered in an unknown way, by" if scopes else "is not computed, but is"
            refuse(f"the gradient of {some(self._unknown)} {how} {node!r}")
        foreign, partial = [], []
        for variable, path in paths.items():
            if not all(backward.could_belong_to(ref, variable) for ref in path.raw):
                foreign.append(variable)
            counts = Counter(backward.scope_of(ref.node) for ref in path.raw)
            others = (backward.origin(scope).losses for scope in scopes if scope not in counts)
            ignored = any(reads(graph, loss.node, variable) for each in others for loss in each)
            if counts and (ignored or max(counts.values()) > 1):
                partial.append(variable)
        if foreign:
            refuse(f"{some(foreign)} is given another variable's gradient")
        if partial:
            refuse(f"{some(partial)} does not take each of the gradients in {some(scopes)} once")
        return scopes

    def _is_zero(self, ref: Ref) -> bool:
        """Whether a gradient is the zeros that scripts put in the place of None."""
        node = self._graph[ref]
        if self._backward.scope_of(node.name):
            return False
        if node.op == "Const":
            return not node.get("value").any()
        return node.op == "ZerosLike" or match(self._graph, "Fill(_, 0)", ref) is not None

    def _total(self, ref: Ref) -> tuple[list[Ref], float] | None:
        """An output of tf.gradients, or the towers' outputs and the factor of their sum."""
        node = self._graph[ref]
        if (raw := self._raw(ref)) is not None:
            return [raw], 1
        parts, factor = node.inputs, 1.0
        if node.op in ("Mean", "Sum") and literal(self._graph, node.inputs[1]) == 0:
            parts = self._stacked(self._graph[source(self._graph, node.inputs[0])])
            factor = 1 / len(parts) if parts and node.op == "Mean" else 1
        elif node.op in ("Concat", "ConcatV2"):  # which adds sparse gradients
            parts = parts[1:] if node.op == "Concat" else parts[:-1]
        elif node.op not in (*SUMS, "AddN"):
            return None
        raws = [raw for part in parts if (raw := self._raw(part)) is not None]
        return (raws, factor) if raws and len(raws) == len(parts) else None

    def _raw(self, ref: Ref) -> Ref | None:
        ref = source(self._graph, ref)
        dense = match(self._graph, "UnsortedSegmentSum(g, rows)", ref)
        if dense and self._backward.scope_of(dense["rows"].node):
            ref = dense["g"]
        return ref if self._backward.scope_of(ref.node) else None

    def _stacked(self, node: Node) -> list[Ref]:
        if node.op == "Pack":
            return node.inputs if node.get("axis", 0) == 0 else []
        if node.op not in ("Concat", "ConcatV2"):
            return []
        parts = list(node.inputs)
        axis = parts.pop(0 if node.op == "Concat" else -1)
        found = [each["g"] for p in parts if (each := match(self._graph, "ExpandDims(g, 0)", p))]
        return found if len(found) == len(parts) and literal(self._graph, axis) == 0 else []

    def _clipping(self, ref: Ref, variable: str) -> tuple[Stage, Ref] | None:
        graph, number = self._graph, self._values.number
        for found in matches(graph, _BY_GLOBAL_NORM, ref):
            limit = self._setting(found["limit"], "clip_norm")
            if math.isinf(limit) or self._is_inverse(found["inverse"], limit):
                return Stage("global_norm", limit, group=str(found["norm"])), found["g"]
        for found in matches(graph, _BY_NORM, ref):
            total = match(graph, "Sum(g * g, axes)", found["squares"])
            if total and total["g"] == found["g"] and self._are_all_axes(total["axes"], variable):
                bound = number(found["limit"], self._training)
                if bound and ("inverse" not in found or self._is_inverse(found["inverse"], bound)):
                    return Stage("norm", bound), found["g"]
        for found in matches(graph, _BY_VALUE, ref):
            if not self._backward.scopes_behind([found["high"], found["low"]]):
                high = self._setting(found["high"], "clip_value")
                low = self._setting(found["low"], "clip_value", -math.inf)
                return Stage("value", high, low), found["g"]
        return None

    def _multiplier(self, ref: Ref) -> tuple[Stage, Ref] | None:
        for found in matches(self._graph, "(g * factor) | (g / divisor) | Neg(g)", ref):
            given = found.get("factor") or found.get("divisor")
            amount = -1 if given is None else self._values.number(given, self._training)
            if amount is not None and (amount or "factor" in found):
                return Stage("multiplier", 1 / amount if "divisor" in found else amount), found["g"]
        return None

    def _setting(self, ref: Ref, keyword: str, otherwise: float = math.inf) -> float:
        if (value := self._values.number(ref, self._training)) is None:
            self._training.refuse(f"the limit of its clipping {self._values.why(ref)}", keyword)
        return otherwise if value is None else value

    def _is_inverse(self, ref: Ref, value: float) -> bool:
        inverse = self._values.number(ref, self._training)
        return inverse is not None and math.isclose(inverse * value, 1, rel_tol=1e-5)

    def _are_all_axes(self, ref: Ref, variable: str) -> bool:
        graph = self._graph
        rank = len(graph[variable].get("shape") or ())
        if graph[ref].op == "Const":
            return len(graph[ref].get("value").unique()) == rank
        return match(graph, f"Range(0, Rank() | {rank}, 1)", ref) is not None

    def _members(self, norm: Ref) -> list[Ref] | None:
        """The tensors whose global norm this is."""
        graph = self._graph
        for whole, part in (("Sum(parts) * 2", "L2Loss(g)"), ("Sum(parts)", "Sum(g * g)")):
            found = match(graph, f"Sqrt({whole})", norm)
            if found and (stack := graph[found["parts"]]).op == "Pack":
                members = [each["g"] for ref in stack.inputs if (each := match(graph, part, ref))]
                return members if len(members) == len(stack.inputs) else None
        return None
