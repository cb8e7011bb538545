"""The one place that calls fsspec. Each function is a request that can safely be repeated."""

from __future__ import annotations

import contextlib
import datetime
import errno
import os
import posixpath
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from stepwell import _urls
from stepwell._filesystem import outages
from stepwell._filesystem.interface import Bytes, Info
from stepwell._urls import Url
from stepwell.errors import StepwellError

_T = TypeVar("_T")

_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}
_PART_BYTES = 16 << 20
_MOST_PARTS = 9000  # S3 allows 10,000
# What the backends call a file's time of writing, and the identity of its contents.
_TIMES = ("mtime", "LastModified", "last_modified", "created")
_VERSIONS = ("generation", "ETag", "etag")


class MissingBackendError(StepwellError, ImportError):
    """The package that reaches a kind of URL is not installed."""


def backends(url: str) -> list[Any]:
    """fsspec's class for each of the URL's schemes. It makes no request."""
    import fsspec

    schemes = url.partition("://")[0].split("::")
    if "::" in _urls.redacted(url).partition("://")[2].rpartition("]")[2]:
        raise ValueError(f"{url} names a file inside another. Unpack it, and give its own URL.")
    found = []
    for scheme in schemes:
        try:
            found.append(fsspec.get_filesystem_class(scheme))
        except ValueError:
            raise ValueError(f"{url} begins with {scheme!r}, which fsspec does not know") from None
        except ImportError as error:
            extra = _EXTRAS.get(scheme)
            fix = f"Run: pip install 'stepwell[{extra}]'" if extra else str(error)
            raise MissingBackendError(f"{url} needs a package that is missing. {fix}") from error
    return found


def info(url: str) -> Info | None:
    try:
        return _info(_request(url, lambda client, path: client.info(path)))
    except (FileNotFoundError, NotADirectoryError):
        return None


def check_bucket(url: str) -> None:
    if url.partition("://")[0].rpartition("::")[2] in _EXTRAS:
        with contextlib.suppress(PermissionError):  # one may be granted only a part of the bucket
            if info(root := _urls.root_of(url)) is None:
                raise FileNotFoundError(f"{root}: the bucket does not exist.")


def listing(url: str, *, recursive: bool = False) -> dict[str, Info]:
    """What is in a folder, by its path from there; with `recursive`, only the files."""

    def entries(client: Any, path: str) -> dict[str, Info]:
        found = client.find(path, detail=True).values() if recursive else client.ls(path, True)
        start = f"{path.strip('/')}/".lstrip("/")
        named = {each["name"].lstrip("/"): each for each in found}
        return {
            name.removeprefix(start).rstrip("/"): _info(each)
            for name, each in sorted(named.items())
            # Consoles mark a folder by an empty object, whose name ends in a slash.
            if name.startswith(start) and name != start and not (recursive and name[-1] == "/")
        }

    try:
        return _request(url, entries)
    except (FileNotFoundError, NotADirectoryError):
        return {}


def glob(pattern: str) -> list[str]:
    def matches(client: Any, path: str) -> list[str]:
        start = pattern.removesuffix(path)
        found = client.glob(path, detail=True)
        return sorted(Url(start + name) for name, each in found.items() if each["type"] == "file")

    try:
        return _request(pattern, matches)
    except FileNotFoundError:
        return []


def read(url: str, start: int | None = None, end: int | None = None) -> bytes:
    return bytes(_request(url, lambda client, path: client.cat_file(path, start=start, end=end)))


def write(url: str, pieces: Sequence[Bytes]) -> None:
    """Upload a file, of which no more than a part is copied at a time."""
    size = sum(map(len, pieces))
    part = max(_PART_BYTES, size // _MOST_PARTS)

    def upload(client: Any, path: str) -> None:
        if size <= part:
            client.pipe_file(path, b"".join(pieces))
            return
        file = client.open(path, "wb", block_size=part)
        try:
            for piece in pieces:
                for start in range(0, len(piece), part // 4):
                    file.write(memoryview(piece)[start : start + part // 4])
            file.close()
        except BaseException:
            with contextlib.suppress(Exception):
                file.discard()
            with contextlib.suppress(AttributeError):
                file.closed = True  # or its finalizer would commit what it has
            raise

    _request(url, upload, writes=True)


def create(url: str, contents: bytes) -> bool:
    """Write a file unless it exists, and say whether it now has these contents.

    That is also so if the answer to an earlier attempt was lost.
    """
    if _create_only(url, lambda client, path, mode: client.pipe_file(path, contents, mode=mode)):
        return True
    return read(url) == contents


def upload(source: Path, url: str, *, overwrite: bool) -> bool:
    """Upload a local file. False if `url` exists, and was not to be overwritten."""

    def put(client: Any, path: str, mode: str) -> None:
        client.put_file(str(source), path, mode=mode)

    if not overwrite:
        return _create_only(url, put)
    _request(url, lambda client, path: put(client, path, "overwrite"), writes=True)
    return True


def creates_atomically(url: str) -> bool:
    """False for a backend that only looks whether a file exists, and then writes it."""
    import fsspec

    backend = backends(url)[-1]
    return backend.async_impl or backend.pipe_file is not fsspec.AbstractFileSystem.pipe_file


def copy(source: str, target: str) -> None:
    _, old = _open(source)
    _request(target, lambda client, path: client.cp_file(old, path), writes=True)


def remove(url: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        _request(url, lambda client, path: client.rm_file(path))


def remove_empty_folder(url: str) -> None:
    if _has_folders(url):
        with contextlib.suppress(OSError):
            _request(url, lambda client, path: client.rmdir(path))


def _create_only(url: str, put: Callable[[Any, str, str], object]) -> bool:
    try:
        _request(url, lambda client, path: put(client, path, "create"), writes=True)
    except OSError as error:
        if error.errno == errno.ENOSYS:  # of which the claim on the folder has warned
            _request(url, lambda client, path: put(client, path, "overwrite"), writes=True)
            return True
        # s3fs knows a failed condition only by a field that not every store sends.
        if isinstance(error, FileExistsError) or (error.errno == errno.EINVAL and info(url)):
            return False
        raise
    return True


def _has_folders(url: str) -> bool:
    """The asynchronous backends are object stores, where making a folder would make a bucket."""
    return not backends(url)[-1].async_impl


def _open(url: str) -> tuple[Any, str]:
    """fsspec's client, which it keeps for each process, and the path as that takes it."""
    import fsspec

    whole = _urls.with_secrets(url.replace(os.sep, "/"))
    # Others change a run's folder, so no listing may be remembered.
    if all(backend.async_impl for backend in backends(url)):
        client, path = fsspec.url_to_fs(whole, use_listings_cache=False)
    else:
        client, path = fsspec.url_to_fs(whole)
        client.invalidate_cache()
    return client, path


def _request(url: str, action: Callable[[Any, str], _T], *, writes: bool = False) -> _T:
    makes_folder = _has_folders(url) and writes

    def once() -> _T:
        try:
            client, path = _open(url)
            if makes_folder:
                client.makedirs(posixpath.dirname(path), exist_ok=True)
            return action(client, path)
        except Exception as error:
            failure = _translated(error, url)
        raise failure  # here, so that it has no context, whose text may have a secret

    return outages.attempt(once)


def _translated(error: Exception, url: str) -> OSError:
    """An `OSError` that names the URL. All that is not known to last is taken for an outage."""
    reason = _urls.scrubbed(getattr(error, "strerror", None) or str(error) or repr(error))
    if isinstance(error, FileNotFoundError) and " " not in reason:  # only the path once more
        reason = "not found"
    message = f"{url}: {reason.rstrip('.')}."
    for kind in (FileNotFoundError, FileExistsError, NotADirectoryError, PermissionError):
        if isinstance(error, kind):
            return kind(message)
    status = vars(error).get("status") or vars(error).get("code")  # aiohttp's, and gcsfs's
    if reason.startswith("Forbidden") or status in (401, 403):
        return PermissionError(message)
    if isinstance(error, NotImplementedError):
        return OSError(errno.EROFS, f"{url}: this kind of URL does not support that.")
    code = getattr(error, "errno", None)
    if code in (errno.EINVAL, errno.ENOSYS):
        return OSError(code, message)
    is_lasting = isinstance(error, TypeError | ValueError | AttributeError)
    return OSError(message) if is_lasting else outages.OutageError(message)


def _info(details: Mapping[str, Any]) -> Info:
    when = next((details[key] for key in _TIMES if details.get(key)), 0.0)
    modified = when.timestamp() if isinstance(when, datetime.datetime) else when
    if not isinstance(modified, int | float):
        modified = 0.0
    size = details.get("size")
    version = next((details[key] for key in _VERSIONS if details.get(key)), (modified, size))
    is_folder = details["type"] == "directory" or details["name"].endswith("/")
    return Info(
        "folder" if is_folder else "other" if size is None else "file", size or 0, modified, version
    )
