"""One recording by torch's profiler."""

from __future__ import annotations

import warnings

import torch

from stepwell import _filesystem as fs
from stepwell._compat.profiler import is_profiling


class Trace:
    """Begins when it is made. `stop` it, and then `write` it."""

    def __init__(self, *, memory: bool) -> None:
        self._profile = torch.profiler.profile(profile_memory=memory, acc_events=True)
        self._profile.start()

    @classmethod
    def start(cls, *, memory: bool, if_busy: str) -> Trace | None:
        """A new trace; or None and the warning `if_busy`, since torch runs one at a time."""
        if is_profiling():
            warnings.warn(if_busy, stacklevel=3)
            return None
        return cls(memory=memory)

    def stop(self) -> None:
        self._profile.stop()

    def write(self, path: fs.Location) -> None:
        """Write the trace in the format of chrome://tracing and Perfetto."""
        with fs.drafted(path, "trace") as draft:
            self._profile.export_chrome_trace(str(draft))
            draft.stat()  # torch only logs a failure
