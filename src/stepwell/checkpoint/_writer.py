"""Writes a snapshot as a checkpoint, which appears whole or not at all."""

from __future__ import annotations

import contextlib
import dataclasses
import json
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from stepwell import _filesystem as fs
from stepwell._filesystem import Location
from stepwell.checkpoint import _manifest, _run, _safetensors
from stepwell.checkpoint._manifest import File, Manifest, Part
from stepwell.checkpoint._retention import readable_manifests
from stepwell.checkpoint._snapshot import Block, Snapshot
from stepwell.formats.checksum import crc32c


def commit(
    directory: Location, manifest: Manifest, fill: Callable[[Location], dict[str, File]]
) -> Location:
    """Add a checkpoint to a run. `fill` is given a new folder, and returns the files it wrote."""
    with contextlib.ExitStack() as stack:
        while True:
            path = _run.new_path(directory, manifest.step)
            try:
                transaction = stack.enter_context(fs.of(path).transaction(path))
                break
            except FileExistsError:  # a run that this one has replaced took the name just now
                if path == _run.new_path(directory, manifest.step):
                    raise
        files = fill(directory / transaction.name)
        trees = {n.removesuffix(".json"): n for n, file in files.items() if file.format == "tree"}
        same_step = [each for each in _run.entries(directory) if each.step == manifest.step]
        for old in reversed(readable_manifests(same_step).values()):
            manifest = manifest.replacing(old)
        manifest = dataclasses.replace(manifest, files=files, trees=trees)
        transaction.commit(_manifest.NAME, manifest.to_bytes())
    return path


def write_files(folder: Location, snapshot: Snapshot) -> dict[str, File]:
    files, data = {}, snapshot.data
    for name, blocks in snapshot.files.items():
        header = _safetensors.header({key: (b.dtype, b.shape) for key, b in blocks.items()})
        filled = [block for block in blocks.values() if block.size]
        parts = [(b.size, crc32c(data[b.offset : b.offset + b.size])) for b in filled]
        fs.of(folder).write_file(
            folder / name, [header, *(data[run].data for run in _runs(filled))]
        )
        files[name] = File("safetensors", [_part(header), *parts])
    return files | write_tree(folder, _manifest.tree_of(snapshot.rank), snapshot.tree)


def write_tree(folder: Location, name: str, tree: object) -> dict[str, File]:
    text = json.dumps(tree, separators=(",", ":"), allow_nan=False).encode()
    fs.of(folder).write_file(folder / f"{name}.json", [text])
    return {f"{name}.json": File("tree", [_part(text)])}


def _part(data: bytes) -> Part:
    return len(data), crc32c(np.frombuffer(data, np.uint8))


def _runs(blocks: Iterable[Block]) -> Iterator[slice]:
    """Join neighbours: after each write the thread has to take the GIL back from training."""
    start = end = 0
    for block in blocks:
        if block.offset != end:
            if end > start:
                yield slice(start, end)
            start = block.offset
        end = block.offset + block.size
    if end > start:
        yield slice(start, end)
