"""From whatever path a user types to a graph and its checkpoint."""

from __future__ import annotations

import fnmatch
import os
import zipfile
from typing import Any

from google.protobuf import text_format
from google.protobuf.message import DecodeError

from stepwell import _filesystem as fs
from stepwell._arguments import PathLike
from stepwell.checkpoint import _finding, _tensorflow
from stepwell.checkpoint._tensorflow import TensorFlowReader
from stepwell.errors import CheckpointError, GraphError
from stepwell.formats.protos.graph import GraphDef, MetaGraphDef, SavedModel

_SAVED_MODELS = ("saved_model.pb", "saved_model.pbtxt")
_BARE_GRAPHS = ("graph.pbtxt", "*.pbtxt", "*.pb")
_KERAS_FILES, _HDF5 = ("*.keras", "*.h5", "*.hdf5"), b"\x89HDF\r\n\x1a\n"
_LARGEST = 2**31  # bytes in a protocol buffer


def locate(path: PathLike) -> tuple[str, str | None]:
    """The file that holds the graph, and the checkpoint's prefix if there is one."""
    path = _finding.absolute("path", path)
    folder, name = os.path.split(path)
    if name in _SAVED_MODELS and fs.is_file(path):
        return path, _tensorflow.of_saved_model(folder)
    if prefix := _tensorflow.named_by(path):
        return _graph_of(prefix), prefix
    if fs.is_dir(path):
        return _in_folder(path)
    if fs.is_file(path) and not name.endswith(".index") and name != "checkpoint":
        refuse_keras_file(path)
        return path, _newest(folder)
    if fs.is_file(path + ".meta"):
        raise CheckpointError(f"There is no checkpoint at {path}, only its graph {path}.meta.")
    prefix = _prefix(path)
    return _graph_of(prefix), prefix


def read_meta_graph(path: str) -> Any:
    """A MetaGraphDef, from any of the messages that hold a graph, in binary or as text."""
    try:
        if fs.size_of(path) >= _LARGEST:
            raise GraphError(f"{path} is too large to be a graph.")
        content = fs.read_bytes(path)
    except OSError as error:
        raise GraphError(f"{path} could not be read: {error}") from error
    kinds = [SavedModel] if os.path.basename(path) in _SAVED_MODELS else [MetaGraphDef, GraphDef]
    for parse in (_from_binary, _from_text):
        for kind in kinds:
            try:
                meta = _as_meta_graph(parse(content, kind))
            except (DecodeError, text_format.ParseError, ValueError, RecursionError):
                continue
            if meta.graph_def.node and all(node.name and node.op for node in meta.graph_def.node):
                return meta
    raise GraphError(f"{path} holds no TensorFlow graph, in binary or as text, or is damaged.")


def _from_binary(content: bytes, kind: Any) -> Any:
    return kind.FromString(content)


def _from_text(content: bytes, kind: Any) -> Any:
    text = content.decode("utf-8-sig")
    if kind is MetaGraphDef and "graph_def" not in text:
        return kind()  # which saves a slow pass over a bare graph
    return text_format.Parse(text, kind(), allow_unknown_field=True)


def _as_meta_graph(message: Any) -> Any:
    if isinstance(message, GraphDef):
        return MetaGraphDef(graph_def=message)
    if isinstance(message, SavedModel):
        graphs = sorted(message.meta_graphs, key=lambda m: "train" not in m.meta_info_def.tags)
        return graphs[0] if graphs else MetaGraphDef()
    return message


def _in_folder(folder: str) -> tuple[str, str | None]:
    for name in _SAVED_MODELS:
        if fs.is_file(path := os.path.join(folder, name)):
            return path, _tensorflow.of_saved_model(folder)
    if prefix := _newest(folder):
        return _graph_of(prefix), prefix
    if graph := _any_graph(folder):
        return graph, None
    if {"config.json", "model.weights.h5"} <= set(fs.names_in(folder)):
        raise _keras_error(folder, "unzipped (.keras)")
    for pattern in _KERAS_FILES:
        for path in _matching(folder, pattern):
            refuse_keras_file(path)
    raise GraphError(f"There is no TensorFlow graph in {folder}: no .meta, .pb or .pbtxt file.")


def _newest(folder: str) -> str | None:
    return _prefix(folder) if _tensorflow.prefixes_in(folder) else None


def _prefix(path: str) -> str:
    found = _finding.find(path)
    if not isinstance(found, TensorFlowReader):
        raise GraphError(f"{found.path} is a checkpoint of stepwell's own, which holds no graph.")
    return found.path


def _graph_of(prefix: str) -> str:
    if fs.is_file(own := _tensorflow.stem(prefix) + ".meta"):
        return own
    folder = os.path.dirname(prefix)
    if graph := _any_graph(folder, like=prefix):
        return graph
    for name in _SAVED_MODELS if os.path.basename(folder) == "variables" else ():
        if fs.is_file(path := os.path.join(os.path.dirname(folder), name)):
            return path
    raise GraphError(
        f"The checkpoint {prefix} has no graph: there is no .meta, .pb or .pbtxt file beside it. "
        "stepwell.load_checkpoint reads its variables."
    )


def _any_graph(folder: str, like: str = "") -> str | None:
    """The best graph file in a folder. Many scripts write one only with the first checkpoint."""

    def rank(path: str) -> tuple[bool, int, str]:
        prefix = path.removesuffix(".meta")
        is_same_run = prefix.rstrip("-0123456789") == _tensorflow.stem(like).rstrip("-0123456789")
        return is_same_run, _tensorflow.step_in_name(prefix) or 0, path

    for pattern in ("*.meta", ".meta", *_BARE_GRAPHS):
        paths = _matching(folder, pattern)
        if len(paths) > 1 and pattern in _BARE_GRAPHS:
            raise GraphError(f"Name the file of one of these graphs: {', '.join(paths)}")
        if paths:
            return max(paths, key=rank)
    return None


def _matching(folder: str, pattern: str) -> list[str]:
    names = fnmatch.filter(fs.names_in(folder), pattern)
    shown = (name for name in names if name == pattern or not name.startswith("."))
    return list(filter(fs.is_file, (os.path.join(folder, name) for name in shown)))


def refuse_keras_file(path: str) -> None:
    """Keras's own formats hold a model's layers and weights, and no graph."""
    try:
        with fs.open_stream(path) as stream:
            start = stream.read(8)
            names = zipfile.ZipFile(stream).namelist() if start.startswith(b"PK") else []
    except (OSError, zipfile.BadZipFile):
        return
    if start == _HDF5 or "config.json" in names:
        raise _keras_error(path, "HDF5 (.h5)" if start == _HDF5 else "zipped (.keras)")


def _keras_error(path: str, form: str) -> GraphError:
    opening = f"model = keras.saving.load_model({path!r}, compile=False)  # a torch.nn.Module"
    if path.endswith(".weights.h5"):
        opening = f"model.load_weights({path!r})  # of the same model, built by its own code"
    return GraphError(
        f"{path} is in Keras's {form} format, which holds no TensorFlow graph. Keras 3 opens it "
        "on torch, without TensorFlow (pip install keras):\n"
        '  import os; os.environ["KERAS_BACKEND"] = "torch"\n'
        f"  import keras\n  {opening}"
    )
