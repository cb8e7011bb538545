"""URLs of runs and data, without their secrets.

A password or a query, such as a signature, is taken off a URL where it enters the library, and put
back only for the request. So no message, log or stored file can show it.
"""

from __future__ import annotations

import multiprocessing.context
import os
import posixpath
import re
from typing import Any
from urllib.parse import unquote

# fsspec's caches may stand before the scheme. A single letter is a drive.
_SCHEME = r"(?:[a-z]{1,20}::){0,3}[A-Za-z][A-Za-z0-9+.-]{1,30}:"
_ROOT = re.compile(rf"{_SCHEME}//[^/]*")
_COLLAPSED = re.compile(rf"({_SCHEME})[/\\](?![/\\])")  # a Path makes one slash of a URL's two
_LOCAL = re.compile(r"(?:file|local)://(?:localhost(?=/))?")
# A password may hold a slash, which is why a port has to be told from it.
_PASSWORD = re.compile(rf"({_SCHEME}//?[^/:@\s]*):(?![0-9]*(?:/|$))([^@\s]*(?:@[^/@\s]*)*)@")
_QUERY = re.compile(rf"({_SCHEME}/[^\s]*?)\?([^/?=\s]+=[^\s]*)")  # a bare "?" is a pattern's

_passwords: dict[str, str] = {}  # by root
_queries: dict[str, str] = {}  # by the URL that they came with


class Url(str):
    """A URL, with the part of `Path`'s interface that needs no request."""

    __slots__ = ()

    def __truediv__(self, name: str) -> Url:
        return Url(posixpath.join(self, name))

    @property
    def name(self) -> str:
        return self.rpartition("/")[2]

    @property
    def suffix(self) -> str:
        return posixpath.splitext(self.name)[1]

    @property
    def parent(self) -> Url:
        return self if self == root_of(self) else Url(self.rpartition("/")[0])

    def with_name(self, name: str) -> Url:
        return self.parent / name

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker that is being started needs the secrets. A stored pickle must not have them."""
        is_for_a_worker = multiprocessing.context.get_spawning_popen() is not None
        return parse, (with_secrets(self) if is_for_a_worker else str(self),)


def is_url(path: object) -> bool:
    return isinstance(path, str) and _ROOT.match(path) is not None


def root_of(url: str) -> str:
    """The scheme, and the bucket or host."""
    found = _ROOT.match(url)
    assert found is not None
    return found[0]


def parse(text: str) -> str:
    """A `Url`, whose secrets are kept aside; or else a local path, which file:// stands for too."""
    if (collapsed := _COLLAPSED.match(text)) and not os.path.isdir(collapsed[1]):
        text = f"{collapsed[1]}//" + text[collapsed.end() :].replace(os.sep, "/")
    if local := _LOCAL.match(text):
        return text[local.end() :]
    if not is_url(text):
        return text
    url = Url(redacted(text))
    if password := _PASSWORD.match(text):
        _passwords[root_of(url)] = password[2]
    if query := _QUERY.match(text):
        _queries[url.rstrip("/")] = query[2]
    return url


def with_secrets(url: str) -> str:
    """The URL to make a request of. A folder's query goes for all that is in it."""
    root = root_of(url)
    above = [each for each in _queries if _is_within(url, each)]
    if root in _passwords:
        user, _, host = root.rpartition("@")
        url = f"{user}:{_passwords[root]}@{host}{url[len(root) :]}"
    return f"{url}?{_queries[max(above, key=len)]}" if above else str(url)


def _is_within(url: str, given: str) -> bool:
    """A prefix of TensorFlow's stands for the names that go on from it with a dot or a dash."""
    goes_on = url.startswith(given) and url[len(given) : len(given) + 1] in ("", "/", ".", "-")
    return goes_on and root_of(url) == root_of(given)


def as_given(path: object) -> str:
    """A path for another process of this run."""
    return with_secrets(str(path)) if is_url(path) else str(path)


def redacted(text: str) -> str:
    """`text`, without the password and the query of any URL in it."""
    return _QUERY.sub(r"\1", _PASSWORD.sub(r"\1@", text)) if ":/" in text else text


def scrubbed(message: str) -> str:
    """Another library's message, without the secrets that it may quote in any form."""
    message = redacted(message)
    values = [pair.partition("=")[2] for query in _queries.values() for pair in query.split("&")]
    for secret in [*_passwords.values(), *(value for value in values if len(value) >= 8)]:
        for form in filter(None, {secret, unquote(secret)}):
            message = message.replace(form, "***")
    return message
