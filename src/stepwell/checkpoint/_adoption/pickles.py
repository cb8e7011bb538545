"""The only place that reads a pickle, which it does with torch's restricted loader."""

from __future__ import annotations

import pickle
import re
from typing import Any

import torch

from stepwell import _filesystem as fs
from stepwell._filesystem import Location
from stepwell.errors import CheckpointError

_REFUSED = re.compile(r"(?:GLOBAL|but got <class ')\s*([\w.]+)")


def load(file: Location) -> Any:
    with fs.open_stream(file) as stream:
        try:
            return torch.load(stream, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError as error:
            if found := _REFUSED.search(str(error)):
                raise _refusal(file, stream, found[1]) from None
            raise _unreadable(file, str(error).rpartition("error:")[2].strip()) from None
        except (RuntimeError, EOFError, LookupError, ValueError) as error:
            raise _unreadable(file, str(error) or "it ends too soon") from None


def _refusal(file: Location, stream: Any, first: str) -> CheckpointError:
    """It names all the classes, so that the fix need not be found one class at a time."""
    stream.seek(0)
    try:
        names = sorted({first, *torch.serialization.get_unsafe_globals_in_checkpoint(stream)})
    except (ValueError, RuntimeError, pickle.UnpicklingError):  # it takes only the newer format
        names = [first]
    listing = f"{', '.join(names):.500}"
    return CheckpointError(
        f"{file} holds objects of {listing}, and loading those could run code. If you trust the "
        f"file, call adopt inside `with torch.serialization.safe_globals([{listing}]):`."
    )


def _unreadable(file: Location, reason: str) -> CheckpointError:
    first_line = reason.partition("\n")[0]
    return CheckpointError(f"{file} is damaged, or torch.save did not write it: {first_line:.200}")
