"""Tells what kind of file or folder a path is, and gathers what `stepwell inspect` shows of it."""

from __future__ import annotations

import collections
import contextlib
import math
import os
import warnings
from datetime import datetime
from pathlib import Path
from typing import Any

from stepwell import _filesystem as fs
from stepwell.checkpoint import _finding, _plain, _pretrained, _run, _tensorflow, _tree
from stepwell.checkpoint._checkpoint_reader import CheckpointReader
from stepwell.checkpoint._reader import Reader, omitted_in, open_reader
from stepwell.checkpoint._retention import readable_manifests
from stepwell.cli import _graphs
from stepwell.data import read_records
from stepwell.data._records._files import find_files
from stepwell.data._records._inference import describe_records
from stepwell.errors import DataError
from stepwell.formats import compression, events
from stepwell.formats.records import RecordError
from stepwell.graph._files import refuse_keras_file
from stepwell.summary import _reading

Contents = dict[str, Any]
_GRAPHS = (".meta", ".pb", ".pbtxt")
_KNOWN = "a run, a checkpoint, a TFRecord file, an event file or a safetensors file"


def contents_of(given: str, *, verify: bool) -> Contents:
    path = _finding.absolute("PATH", given)
    if fs.is_file(path) and _begins_as_events(fs.at(path)):
        return _events(fs.at(path))
    if not _begins_as_records(path) and _is_checkpoint(path):
        return _checkpoint(path, verify)
    if fs.is_dir(path) and _reading.event_files(fs.at(path)):
        return _events(fs.at(path))
    if path.endswith(_GRAPHS) and fs.is_file(path) and not _begins_as_records(path):
        return {"kind": "graph", "path": path, "graph": _graphs.graph_alone(path)}
    if fs.is_file(path):
        refuse_keras_file(path)
    try:
        files = find_files(path)
        next(read_records(files), None)
    except RecordError as error:
        if error.offset:
            raise
        raise DataError(f"{path} is not {_KNOWN}, or its start is damaged.") from None
    except FileNotFoundError:
        problem = f"is not {_KNOWN}, and holds none" if fs.exists(path) else "does not exist"
        raise FileNotFoundError(f"{path} {problem}.") from None
    return _records(path, files)


def _begins_as_records(path: str) -> bool:
    """Asked first, since shards of records are named like those of a V1 checkpoint."""
    with contextlib.suppress(RecordError):
        return fs.is_file(path) and next(read_records(path), None) is not None
    return False


def _is_checkpoint(path: str) -> bool:
    folder = fs.at(path).parent if fs.is_file(path) else fs.at(path)
    if _plain.is_plain(path) or _run.is_checkpoint(folder) or _tensorflow.find_prefix(path):
        return True
    if _pretrained.weights_file(path):
        return True
    if fs.is_dir(path) and not _run.entries(folder):
        _run.refuse_if_damaged(folder)
        return False
    return fs.is_dir(path)


def _checkpoint(path: str, verify: bool) -> Contents:
    reader = open_reader(path)
    shapes = {name: shape for name, shape in reader.shapes.items() if shape is not None}
    contents: Contents = {"kind": "safetensors", "path": reader.path, "step": reader.step}
    if isinstance(reader, _tensorflow.TensorFlowReader):
        contents |= _tensorflow_facts(path, reader, verify)
    elif not isinstance(reader, _plain.PlainReader | _pretrained.PretrainedReader):
        contents |= _own_facts(fs.at(path), reader, verify)
    contents["elements"] = sum(map(math.prod, shapes.values()))
    contents["variables"] = {
        name: {"dtype": reader.dtypes[name], "shape": shape} for name, shape in shapes.items()
    }
    if omitted := omitted_in(reader):
        contents["omitted"] = {
            name: {"dtype": each.dtype, "shape": list(each.shape), "crc32c": f"{each.crc32c:08x}"}
            for name, each in omitted.items()
        }
    if fs.is_dir(path) and _reading.event_files(fs.at(path)):
        contents["scalars"] = _scalars(fs.at(path))
    return contents


def _tensorflow_facts(path: str, reader: _tensorflow.TensorFlowReader, verify: bool) -> Contents:
    if verify:
        reader.verify()
    facts: Contents = {"kind": "tensorflow checkpoint", "version": reader.version}
    facts |= {"shards": reader.shards, "verified": verify}
    if fs.is_dir(path) and (found := _tensorflow.prefixes_in(path)):
        facts["checkpoints"] = {
            os.path.basename(prefix): {"step": None if step < 0 else step} for step, prefix in found
        }
    if graph := _graphs.graph_beside(reader.path):
        facts["graph"] = graph
    return facts


def _own_facts(path: fs.Location, reader: Reader, verify: bool) -> Contents:
    with contextlib.closing(CheckpointReader(fs.at(reader.path))) as folder:
        if verify:
            folder.verify()
        parts = {name: _tree.children(node) for name, node in _tree.children(folder.tree()).items()}
        classes = parts.get("session", {}).get("optimizer_classes")
        facts: Contents = {
            "kind": "stepwell checkpoint",
            "verified": verify,
            "models": list(parts.get("models", ())),
            "optimizers": {} if classes is None else folder.decode(classes),
            "state": list(parts.get("state", ())) or None,
            "metrics": dict(reader.metrics),
        }
    if fs.is_dir(path) and (manifests := readable_manifests(_run.entries(path))):
        facts["kind"] = "stepwell run"
        facts["checkpoints"] = {
            each.name: {
                "step": manifest.step,
                "saved": datetime.fromtimestamp(manifest.time)
                .astimezone()
                .isoformat(" ", "seconds"),
                "bytes": sum(size for file in manifest.files.values() for size, _ in file.parts),
                "metrics": manifest.metrics,
            }
            for each, manifest in manifests.items()
        }
    return facts


def _begins_as_events(file: fs.Location) -> bool:
    if "tfevents" in file.name:
        return True
    with contextlib.suppress(RecordError), contextlib.closing(events.read_events(file)) as read:
        for event in read:
            return bool(event.file_version.startswith("brain.Event:"))
    return False


def _events(path: fs.Location) -> Contents:
    files, count, graphs = _reading.event_files(path), 0, 0
    others: collections.Counter[tuple[str, str]] = collections.Counter()
    for file in files:
        kinds: dict[str, str] = {}
        run = "." if file == path else Path(file.parent).relative_to(path).as_posix()
        for event in _reading.readable_events(file, alone=file == path):
            count += 1
            graphs += event.WhichOneof("what") in ("graph_def", "meta_graph_def")
            for value in event.summary.value:
                if (kind := events.kind_of(value, kinds)) != "scalars":
                    others[_labelled(run, value.tag), kind] += 1
    with warnings.catch_warnings(action="ignore"):  # they were given just now
        scalars = _scalars(path)
    return {
        "kind": "events",
        "path": str(path),
        "files": len(files),
        "events": count,
        "graphs": graphs,
        "scalars": scalars,
        "others": {tag: {"kind": kind, "count": n} for (tag, kind), n in sorted(others.items())},
    }


def _scalars(path: fs.Location) -> Contents:
    by_tag = collections.defaultdict(list)
    for row in _reading.read_scalars(path):
        by_tag[_labelled(row.run, row.tag)].append(row)
    return {
        tag: {"count": len(rows), "last_step": rows[-1].step, "last_value": rows[-1].value}
        for tag, rows in sorted(by_tag.items())
    }


def _labelled(run: str, tag: str) -> str:
    return tag if run == "." else f"{run}: {tag}"


def _records(path: str, files: list[str]) -> Contents:
    compressions = set()
    for name in files:
        with fs.open_stream(name) as file:
            compressions.add(compression.detect(file))
    payloads = read_records(files, on_damage="skip")
    count = sum(1 for _ in payloads)
    found = describe_records(files, on_damage="skip")
    return {
        "kind": "tfrecord",
        "path": path,
        "files": len(files),
        "compression": ", ".join(sorted(compressions)),
        "records": count,
        "damaged": payloads.skipped,
        "proto": found.proto,
        "sampled": found.records,
        "features": {
            name: {
                "kind": each.kind,
                "min_length": min(each.lengths, default=0),
                "max_length": max(each.lengths, default=0),
                "read_as": repr(each.spec(name)) if each.kind else None,
            }
            for name, each in found.features.items()
        },
    }
