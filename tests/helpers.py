import atexit
import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path
from unittest import mock

import torch

from stepwell.kernels import plan
from stepwell.kernels.cpu import launch
from stepwell.kernels.cuda import runtime

ROOT = Path(__file__).parent.parent


def run_python(code, *args, timeout=120, **environment):
    """Run `code` in a new interpreter, and return what it printed."""
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code), *map(str, args)],
        env={**os.environ, **environment},
        cwd=ROOT,
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


@contextlib.contextmanager
def reference_backend():
    """Plans made in this block use plain torch operations."""
    with (
        mock.patch.object(launch, "can_run", return_value=False),
        mock.patch.object(runtime, "serves", return_value=False),
        mock.patch.object(plan, "_prefers_batches", return_value=False),
    ):
        yield


def assert_same_bits(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def lasting_folder(prefix):
    """A temporary folder that lasts as long as this process, whatever its forked children do."""
    folder, owner = tempfile.mkdtemp(prefix=prefix), os.getpid()
    atexit.register(lambda: os.getpid() == owner and shutil.rmtree(folder, ignore_errors=True))
    return Path(folder)
