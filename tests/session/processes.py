"""Runs training programs in real processes, which are forked so that each starts at once."""

import contextlib
import multiprocessing
import os
import signal
import warnings

import torch

from tests import device

# The server has torch and stepwell loaded, and no threads that a fork could break.
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["tests.session.preloaded"])
PATIENCE = 120


def _main(function, args, result, where):
    os.setsid()  # a group of its own, with its loader's workers
    multiprocessing.set_start_method("fork", force=True)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    warnings.simplefilter("error")
    warnings.filterwarnings("ignore", "Guards may run slower|.*_set_pg_timeout` is deprecated")
    torch.set_num_threads(1)
    with device.running_on(where):
        torch.save(function(*args), result)


@contextlib.contextmanager
def started(function, *args, result):
    """A process that calls `function` and saves the result. None of its group outlives this."""
    process = CONTEXT.Process(target=_main, args=(function, args, result, device.chosen))
    process.start()
    try:
        yield process
    finally:
        process.kill()
        process.join()
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def exit_code(function, *args, result):
    with started(function, *args, result=result) as process:
        process.join(PATIENCE)
        return process.exitcode


def finished(function, *args, result):
    assert exit_code(function, *args, result=result) == 0
    return torch.load(result)
