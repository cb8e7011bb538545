"""A run that can be restored again, and saved as its graph's own saver would save it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stepwell._messages import listed
from stepwell.checkpoint._tensorflow import TensorFlowReader
from stepwell.errors import CheckpointError, GraphError
from stepwell.graph._patterns import source
from stepwell.graph._restoring import CheckpointSlice, Restorer
from stepwell.graph._roles import Roles
from stepwell.graph._run import Run
from stepwell.graph._training._analysis import analyse
from stepwell.graph._training._building import build
from stepwell.graph._training._findings import Training
from stepwell.graph._variables import Variables
from stepwell.optim._interface import AVERAGE, slots_of, state_of


class RestorableRun(Run):
    """A run that keeps in memory what it restored, since the saver may prune that checkpoint."""

    def __init__(self, meta: Any) -> None:
        super().__init__(meta, None)
        self._held = self._imported.restorer = _MemoryRestorer(self._imported.roles, meta, {})
        self._required = self._held.savers_entries()
        local = {*self._imported.roles.collection("local_variables")}
        own = {
            name: CheckpointSlice(name)
            for name in self._imported.roles.variables
            if name not in local
        }
        self._entries = own | self._required
        self._others: dict[str, Any] = {}  # what the checkpoint has beside variables, as tables
        self._in_use: dict[str, tuple[Any, Training, dict[str, Any]]] = {}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        vars(self)["_held"] = self._imported.restorer

    def optimizer(self, **options: Any) -> Any:
        self._take_slots()
        made, found = (
            super().optimizer(**options),
            {each.name: each for each in analyse(self._imported)},
        )
        name = options.pop("name", None) or next(iter(found))
        self._in_use[name] = made, found[name], options
        return made

    def optimizers(self, **options: Any) -> Any:
        self._take_slots()
        made = super().optimizers(**options)
        self._in_use |= {
            each.name: (made[each.name], each, options) for each in analyse(self._imported)
        }
        return made

    def _by_key(self) -> dict[str, Tensor]:
        """The parameters and buffers that are whole entries of a checkpoint."""
        entries = ((self._entries.get(name), tensor) for name, tensor in self.variables.items())
        return {entry.key: tensor for entry, tensor in entries if entry and not entry.part}

    def _restoring(self, reader: TensorFlowReader) -> Callable[[], None]:
        """Read and check everything. Only the call of the result changes anything."""
        found = Restorer(self._imported.roles, self._imported.meta, reader)
        needed = self._required or self._imported.roles.trainable
        if lacking := sorted(name for name in needed if name not in found.entries):
            raise CheckpointError(f"{reader.path} lacks {listed(lacking, 10)}; nothing changed.")
        try:
            held = _MemoryRestorer(
                self._imported.roles,
                self._imported.meta,
                {n: found.saved(n) for n in found.entries},
            )
        except GraphError as error:
            raise CheckpointError(f"{reader.path} does not fit; nothing changed. {error}") from None
        used = {entry.key for entry in found.entries.values()}
        others = {key: reader.read(key) for key in held.savers_keys() & reader.shapes.keys() - used}

        def commit() -> None:
            self._imported.reader, self._others = reader, others
            self._held = self._imported.restorer = held
            self._add_late_variables()
            self._assign(held.values)
            self._imported.step = self._imported.saved_step()
            for training in analyse(self._imported) if self._in_use else ():
                if training.name in self._in_use:
                    optimizer, _, options = self._in_use[training.name]
                    options = {key: value for key, value in options.items() if key != "strict"}
                    optimizer.load_state_dict(build(self._imported, training, options).state_dict())

        return commit

    def _values(self, given: dict[str, Any]) -> dict[str, Any]:
        """A checkpoint's contents. What is `given` gives way only to our optimizers' state."""
        live = self._take_slots()
        values, parts = self._others | given, defaultdict(list)
        for name, (key, part) in self._entries.items():
            is_had = name in self._required or name not in self._imported.variables.faults
            if is_had and (name in live or key not in given):
                value = self._imported.value(name)
                if isinstance(value, Tensor):
                    value = value.detach().to(
                        "cpu", self._imported.roles.variables[name].get("dtype")
                    )
                if part:
                    parts[key].append((part, value))
                else:
                    values[key] = value
        return values | {key: _joined(pieces) for key, pieces in parts.items()}

    def _take_slots(self) -> dict[str, Tensor]:
        state: dict[str, Tensor] = {}
        for optimizer, training, _ in self._in_use.values():
            if state_of(optimizer).raw_weights is not None:
                raise GraphError("The averages are in the model. Leave averaged() first.")
            state.update(self._state_of(optimizer, training))
        self._held.keep(state)
        self._assign(state)
        return state

    def _state_of(self, optimizer: Any, training: Training) -> Iterator[tuple[str, Tensor]]:
        """An optimizer's state, by the names of the graph's variables."""
        shadows = training.average.shadows if training.average else {}
        for update in training.updates:
            param = self._imported.tensor(update.variable)
            state = slots_of(optimizer, param)
            yield from ((slot, state[key]) for key, slot in update.slots.items() if key in state)
            if update.variable in shadows and AVERAGE in state_of(optimizer).extras.get(param, {}):
                yield shadows[update.variable], state_of(optimizer).extras[param][AVERAGE]
            betas = optimizer.param_groups[0].get("betas", ())
            for role, beta in zip(("beta1_power", "beta2_power"), betas, strict=False):
                power = float(np.float32(beta)) ** (state_of(optimizer).counts.updates + 1)
                name = source(self._imported.graph, update.inputs[role]).node
                if name in self._imported.roles.variables:
                    yield name, torch.tensor(power, dtype=self._imported.graph[name].get("dtype"))

    @torch.no_grad()
    def _assign(self, values: dict[str, Any]) -> None:
        for name, tensor in self.variables.items():
            if name in values:
                tensor.copy_(values[name])

    def _add_late_variables(self) -> None:
        """Give a tensor to each variable whose initializer could not run."""
        own = self._imported.variables
        if own.faults:
            with torch.inference_mode(False):
                fresh = Variables(self._imported.roles, self._imported.restorer)
            for name in [name for name in own.faults if name in fresh.tensors]:
                own.tensors[name], own.keys[name] = fresh.tensors[name], fresh.keys[name]
                del own.faults[name]
            self._imported.restorer.forget()


class _MemoryRestorer(Restorer):
    """Gives variables' values from memory, as if from a checkpoint."""

    def __init__(self, roles: Roles, meta: Any, values: dict[str, Any]) -> None:
        super().__init__(roles, meta, None)
        self.values: dict[str, Any] = {}
        self.keep(values)

    def keep(self, values: dict[str, Any]) -> None:
        self.values |= values
        self.entries |= {name: CheckpointSlice(name) for name in values}
        self.forget()

    def saved(self, name: str) -> Any:
        value = self.values.get(name)
        return value.clone() if isinstance(value, Tensor) else value

    def savers_entries(self) -> dict[str, CheckpointSlice]:
        """Where the graph's own saver looks for each variable."""
        return {
            name: entry
            for name in self._roles.variables
            for write in self._writes[name]
            if write.name in self._own_saver and (entry := self._restored(write))
        }

    def savers_keys(self) -> set[str]:
        reads = (node for node in self._own_saver.values() if node.op.startswith("Restore"))
        names = (self._roles.graph[ref].get("value") for node in reads for ref in node.inputs[1:2])
        return {key.decode() for each in names if each is not None for key in each.flat}


_Held = _MemoryRestorer  # its name in pickles of the first release


def _joined(pieces: list[tuple[tuple[slice, ...], Tensor]]) -> Tensor:
    """A partitioned variable, whole. TensorFlow's savers cut their parts from that too."""
    ends = [
        [axis.start + size for axis, size in zip(part, value.shape, strict=True)]
        for part, value in pieces
    ]
    whole = pieces[0][1].new_zeros(np.max(ends, 0).tolist())
    for part, value in pieces:
        whole[part] = value
    return whole
