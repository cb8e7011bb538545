"""Writes a job's model with its own `save_pretrained`, as transformers' and peft's models have."""

from __future__ import annotations

import contextlib
import re
from typing import Any

from stepwell import _filesystem as fs
from stepwell import storage
from stepwell.checkpoint import _run
from stepwell.errors import CheckpointError

# A loader would prefer one of these that an earlier export has left.
_WEIGHTS = re.compile(r"(adapter_)?model(-[0-9]+-of-[0-9]+)?\.safetensors(\.index\.json)?")


def write_pretrained(model: Any, folder: fs.Location, *, replace: bool) -> None:
    """Each file appears whole, and the configuration, by which loaders know the folder, last."""
    if _run.is_checkpoint(folder) or fs.was_claimed(folder):
        raise CheckpointError(f"{folder} is a run or a checkpoint. Export to another folder.")
    old = list(filter(_WEIGHTS.fullmatch, fs.names_in(folder)))
    if old and not replace:
        raise CheckpointError(f"{folder} already holds a model. Give another place, or --force.")
    filesystem = fs.of(folder)
    filesystem.ensure_folder(folder)
    draft = filesystem.draft_in(folder, "export")
    try:
        model.save_pretrained(str(draft))
        names = list(fs.of(draft).files_in(draft, recursive=True))
        for name in sorted(names, key=lambda name: name.endswith("config.json")):
            if name == "README.md" and fs.exists(folder / name):
                continue  # peft's is a blank form, and this one may be filled in
            filesystem.ensure_folder((folder / name).parent)
            filesystem.publish(draft / name, folder / name)
        for name in set(old) - set(names):
            filesystem.remove(folder / name)
    finally:
        with contextlib.suppress(OSError):
            storage.remove(draft)
