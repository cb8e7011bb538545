"""Finds the vocabulary files that a graph names, without ever following its own paths."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping

from stepwell import _filesystem as fs
from stepwell._arguments import PathLike
from stepwell.errors import GraphError

Named = PathLike | Iterable[PathLike] | Mapping[str, PathLike] | None


class Assets:
    """The files and folders that the user named, and then the model's own `assets` folder."""

    def __init__(self, model_folder: str | None = None, named: Named = None) -> None:
        self._model_folder = model_folder
        self._files: dict[str, str] = {}
        self._folders: list[str] = []
        if isinstance(named, Mapping):
            self._files = {file_name(str(key)): _existing(path) for key, path in named.items()}
        elif named is not None:
            is_one = isinstance(named, str | bytes) or not isinstance(named, Iterable)
            for path in map(_existing, [named] if is_one else named):  # type: ignore[arg-type]
                if fs.is_dir(path):
                    self._folders.append(path)
                else:
                    self._files[os.path.basename(path)] = path

    def find(self, stored_path: str) -> str:
        """The file to read in the place of a path that is stored in the graph."""
        if (name := file_name(stored_path)) in self._files:
            return self._files[name]
        for path in (os.path.join(folder, name) for folder in self._folders):
            if fs.is_file(path):
                return path
        advice = "name it with import_run(path, assets=...)"
        if self._model_folder is not None:
            folder = os.path.join(self._model_folder, "assets")
            if fs.is_file(path := os.path.join(folder, name)):
                home = os.path.join(os.path.realpath(self._model_folder), "")
                if not os.path.realpath(path).startswith(home):
                    raise GraphError(
                        f"{path} is a link that leaves the model's folder. To read it, {advice}."
                    )
                return path
            advice = f"put it in {folder}, or {advice}"
        raise GraphError(
            f"The graph needs the vocabulary {name!r:.200}. A path that is stored in a graph is "
            f"never followed: {advice}."
        )


def file_name(stored_path: str) -> str:
    """The last part of a path from any system."""
    return re.split(r"[/\\:\0]", stored_path)[-1]


def _existing(path: object) -> str:
    if not fs.exists(found := str(fs.location("assets", path))):
        raise FileNotFoundError(f"assets names {found}, which does not exist")
    return found
