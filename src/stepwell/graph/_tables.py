"""Fills a graph's lookup tables: from its checkpoint, its constants, or vocabulary files."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from stepwell.checkpoint._tensorflow import TensorFlowReader
from stepwell.data._features.vocabulary import read_lines, warn_of_byte_order_mark
from stepwell.errors import DataError, GraphError
from stepwell.graph._assets import Assets
from stepwell.graph._nodes import Node, Ref
from stepwell.graph._ops._arrays import as_array, as_bytes, as_value, items_of, strings
from stepwell.graph._ops.strings import to_number
from stepwell.graph._ops.tables import LookupTable
from stepwell.graph._patterns import source
from stepwell.graph._restoring import restored_from
from stepwell.graph._roles import Roles

_FROM_TENSORS = ("InitializeTable", "InitializeTableV2", "LookupTableImport", "LookupTableImportV2")
_FROM_FILES = ("InitializeTableFromTextFile", "InitializeTableFromTextFileV2")
_WHOLE_LINE, _LINE_NUMBER = -2, -1


class Tables:
    """Each table is filled when a module first needs it. `evaluate` computes a tensor."""

    def __init__(self, roles: Roles) -> None:
        self._roles, self.assets = roles, Assets()
        self._filled: dict[str, LookupTable] = {}

    def filled(
        self, name: str, reader: TensorFlowReader | None, evaluate: Callable[[Ref], Any]
    ) -> LookupTable:
        if (shared := _shared_name(node := self._roles.graph[name])) not in self._filled:
            try:
                self._filled[shared] = self._fill(node, reader, evaluate)
            except (DataError, ValueError, TypeError, LookupError, OSError, RuntimeError) as error:
                raise GraphError(f"The table {name!r} cannot be filled: {error}") from error
        return self._filled[shared]

    def _fill(
        self, table: Node, reader: TensorFlowReader | None, evaluate: Callable[[Ref], Any]
    ) -> LookupTable:
        graph, users = self._roles.graph, self._users(table)
        imports = [node for node in users if node.op in _FROM_TENSORS and len(node.inputs) == 3]
        saved = {n: [restored_from(graph, ref) for ref in n.inputs[1:]] for n in imports}
        for entries in saved.values():
            if reader and all(each and each.key in reader.shapes for each in entries):
                keys, values = (as_array(reader.read(each.key)) for each in entries if each)
                unused = [each for ref in table.inputs for each in items_of(evaluate(ref))]
                return _table(table, keys, values, unused)  # a dense table marks its free rows
        for node in users:
            if node.op in _FROM_FILES:
                keys, values = self._columns(table, node)
                return _table(table, keys, values, [])
            if node in saved and not any(saved[node]):
                keys, values = (as_array(evaluate(ref)) for ref in node.inputs[1:])
                return _table(table, keys, values, [])
        raise ValueError("it is in no checkpoint, and has no initializer that can be run")

    def _users(self, table: Node) -> list[Node]:
        graph, shared = self._roles.graph, _shared_name(table)
        same = {name for name in self._roles.tables if _shared_name(graph[name]) == shared}
        return [
            node
            for node in graph
            if "Table" in node.op and node.inputs and source(graph, node.inputs[0]).node in same
        ]

    def _columns(self, table: Node, initializer: Node) -> list[NDArray[Any]]:
        path, size = self.assets.find(self._stored_path(initializer)), initializer.get("vocab_size")
        lines = read_lines(path, size if size and size > 0 else None)
        warn_of_byte_order_mark(path, lines[0])
        delimiter = as_bytes(initializer.get("delimiter", "\t"))
        columns = []
        for part in ("key", "value"):
            index, dtype = initializer.get(f"{part}_index"), table.get(f"{part}_dtype")
            if index == _LINE_NUMBER:
                columns.append(np.arange(len(lines)) + initializer.get("offset", 0))
                continue
            texts = lines if index == _WHOLE_LINE else _column(lines, delimiter, index, path)
            column = strings(texts, [len(lines)])
            columns.append(
                column if dtype == "string" else to_number(column, out_type=dtype).numpy()
            )
        return columns

    def _stored_path(self, initializer: Node) -> str:
        """A SavedModel lists its assets' names, and may pass each through a variable."""
        graph, meta = self._roles.graph, self._roles.meta
        node = graph[source(graph, initializer.inputs[1])]
        if f"{node.name}/Assign" in graph.nodes:
            node = graph[source(graph, graph[f"{node.name}/Assign"].inputs[-1])]
        for asset in meta.asset_file_def:
            if Ref.parse(asset.tensor_info.name).node == node.name:
                return str(asset.filename)
        with contextlib.suppress(AttributeError, ValueError):
            return str(node.get("value").item().decode(errors="surrogateescape"))
        raise ValueError(f"the name of its file comes from {node!r}, and is not a constant")


def _shared_name(table: Node) -> str:
    """Nodes with the same one are one table."""
    return f"shared {name}" if (name := table.get("shared_name")) else table.name


def _column(lines: list[bytes], delimiter: bytes, index: int, path: str) -> list[bytes]:
    rows = [line.split(delimiter) for line in lines]
    for number, row in enumerate(rows, 1):
        if not 0 <= index < len(row):
            raise ValueError(f"line {number} of {path} has no column {index + 1}")
    return [row[index] for row in rows]


def _table(node: Node, keys: NDArray[Any], values: NDArray[Any], unused: list[Any]) -> LookupTable:
    for part, array in (("key", keys), ("value", values)):
        found = "string" if array.dtype.hasobject else torch.as_tensor(as_value(array[:0])).dtype
        if found != (wanted := node.get(f"{part}_dtype")):
            raise ValueError(f"its {part}s are {found}, and not {wanted}")
    items = items_of(keys)
    values = values.reshape(len(items), *node.get("value_shape", ()))
    used = np.array([key not in unused for key in items], bool)
    return LookupTable([key for key in items if key not in unused], values[used])
