"""A queue of tuples of tensors, whose methods make ops."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from stepwell._arguments import flag, integer
from stepwell.errors import OutOfRangeError
from stepwell.v1._queues.buffer import Buffer
from stepwell.v1._queues.components import Component, Shape
from stepwell.v1._queues.ops import Op, value_of
from stepwell.v1._queues.values import DType, as_result


class Queue:
    """A queue whose methods return ops, as in TensorFlow: nothing happens until one is called."""

    def __init__(
        self, buffer: Buffer, components: list[Component], names: list[Any] | None = None
    ) -> None:
        self._buffer, self._components, self._names = buffer, components, names

    @property
    def name(self) -> str:
        return self._buffer.name

    @property
    def names(self) -> list[Any] | None:
        """The keys of an element, if elements are dicts."""
        return self._names

    @property
    def dtypes(self) -> list[DType | None]:
        return [component.dtype for component in self._components]

    @property
    def shapes(self) -> list[Shape | None]:
        return [component.shape for component in self._components]

    def enqueue(self, vals: Any, name: str | None = None) -> Op:
        """An op that adds one element, waiting for room."""
        sources = self._in_order(vals)
        return self._op(name, "enqueue", lambda: self._put(value_of(sources), many=False))

    def enqueue_many(self, vals: Any, name: str | None = None) -> Op:
        """An op that adds an element for each row of `vals`."""
        sources = self._in_order(vals)
        return self._op(name, "enqueue_many", lambda: self._put(value_of(sources), many=True))

    def dequeue(self, name: str | None = None) -> Any:
        """An op for each component of the next element: one, a list, or a dict of them."""
        return self._outputs(self._op(name, "dequeue", self._take_one))

    def dequeue_many(self, n: Any, name: str | None = None) -> Any:
        """As `dequeue`, for `n` elements stacked. Fewer, in a closed queue, are out of range."""
        return self._outputs(self._op(name, "dequeue_many", self._taker(n, or_fewer=False)))

    def dequeue_up_to(self, n: Any, name: str | None = None) -> Any:
        """As `dequeue_many`, but a closed queue gives up its last few elements."""
        return self._outputs(self._op(name, "dequeue_up_to", self._taker(n, or_fewer=True)))

    def close(self, cancel_pending_enqueues: bool = False, name: str | None = None) -> Op:
        """An op after which nothing more can be enqueued. What is there can still be read."""
        cancel = flag("cancel_pending_enqueues", cancel_pending_enqueues)
        return self._op(name, "close", lambda: self._buffer.close(cancel=cancel))

    def is_closed(self, name: str | None = None) -> Op:
        """An op for whether the queue is closed."""
        return self._op(name, "is_closed", lambda: self._buffer.closed)

    def size(self, name: str | None = None) -> Op:
        """An op for the number of elements."""
        return self._op(name, "size", self._buffer.size)

    def __iter__(self) -> Iterator[Any]:
        """Dequeue elements, at once, until the queue is closed and empty."""
        while True:
            try:
                parts = self._take_one()
            except OutOfRangeError:
                return
            yield self._pack(parts)

    def _op(self, name: str | None, action: str, function: Callable[[], Any]) -> Op:
        return Op(function, name or f"{self.name}/{action}")

    def _outputs(self, op: Op) -> Any:
        return self._pack([op[i] for i in range(len(self._components))])

    def _pack(self, parts: list[Any]) -> Any:
        if self._names is not None:
            return dict(zip(self._names, parts, strict=True))
        return parts[0] if len(parts) == 1 else parts

    def _in_order(self, vals: Any) -> list[Any]:
        if self._names is not None:
            if not isinstance(vals, Mapping) or set(vals) != set(self._names):
                found = list(vals) if isinstance(vals, Mapping) else type(vals).__name__
                raise ValueError(
                    f"The queue {self.name!r} takes dicts with the keys {self._names}, got {found}"
                )
            return [vals[name] for name in self._names]
        if isinstance(vals, Mapping):
            raise ValueError(f"The queue {self.name!r} needs names= to take a dict")
        parts = list(vals) if isinstance(vals, list | tuple) else [vals]
        if len(parts) != len(self._components):
            raise ValueError(
                f"The queue {self.name!r} takes a list of {len(self._components)} components, "
                f"got {len(parts)}. A component that is itself a list goes inside that list."
            )
        return parts

    def _put(self, parts: list[Any], *, many: bool, keep: Sequence[bool] | None = None) -> None:
        pairs = zip(self._components, parts, strict=True)
        block = [component.rows(part, many=many) for component, part in pairs]
        counts = [len(rows) for rows in block]
        if len(set(counts)) > 1:
            raise ValueError(f"The components for {self.name!r} differ in length: {counts}")
        if keep is None:
            self._buffer.put(block, range(counts[0]))
        elif len(keep) == counts[0]:
            self._buffer.put(block, [row for row, kept in enumerate(keep) if kept])
        else:
            raise ValueError(f"keep_input has {len(keep)} values for {counts[0]} elements")

    def _take_one(self) -> list[Any]:
        [(block, row)] = self._buffer.take(1)
        return [as_result(rows[row]) for rows in block]

    def _taker(self, n: Any, *, or_fewer: bool) -> Callable[[], list[Any]]:
        if not callable(n):
            integer("n", n)

        def take() -> list[Any]:
            entries = self._buffer.take(integer("n", value_of(n)), or_fewer=or_fewer)
            return [
                as_result(component.stack([block[i][row] for block, row in entries]))
                for i, component in enumerate(self._components)
            ]

        return take
