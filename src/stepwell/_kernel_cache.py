"""Keeps compiled kernels on disk. Any trouble with the disk only costs a compilation."""

from __future__ import annotations

import contextlib
import hashlib
import os
import tempfile
from pathlib import Path

_DIGEST_BYTES = 32


def read(key: str) -> bytes | None:
    """The machine code stored under `key`, if it is there and whole."""
    try:
        content = (_folder() / key).read_bytes()
    except (OSError, RuntimeError):
        return None
    digest, code = content[:_DIGEST_BYTES], content[_DIGEST_BYTES:]
    return code if digest == _digest(key, code) else None


def write(key: str, code: bytes) -> None:
    with contextlib.suppress(OSError, RuntimeError):
        folder = _folder()
        descriptor, temporary = tempfile.mkstemp(dir=folder, suffix=".tmp")
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.write(_digest(key, code) + code)
            os.replace(temporary, folder / key)
        finally:
            Path(temporary).unlink(missing_ok=True)


def _digest(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()


def _folder() -> Path:
    root = os.environ.get("STEPWELL_CACHE_DIR") or Path(
        os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "stepwell"
    )
    folder = Path(root, "kernels")
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    # The files are run as code, so a folder that someone else can write to is never used.
    status = folder.stat()
    if hasattr(os, "geteuid") and (status.st_uid != os.geteuid() or status.st_mode & 0o022):
        raise PermissionError(f"{folder} is not private")
    return folder
