"""Keeps the tests of threads from hanging, and from leaving one behind."""

import contextlib
import signal
import threading
from concurrent.futures import Future

import pytest

from stepwell import v1
from stepwell.data._waiting import poll

LIMIT_SECONDS = 60


@pytest.fixture(autouse=True)
def no_hang_or_stray_thread():
    def give_up(*_):
        pytest.fail("The test hung")

    before = set(threading.enumerate())
    handler = signal.signal(signal.SIGALRM, give_up)
    signal.setitimer(signal.ITIMER_REAL, LIMIT_SECONDS, 5)
    yield
    signal.setitimer(signal.ITIMER_REAL, 0)
    signal.signal(signal.SIGALRM, handler)
    assert poll(lambda: set(threading.enumerate()) <= before, 10), threading.enumerate()


def in_thread(function):
    future = Future()

    def call():
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=call, daemon=True).start()
    return future


@contextlib.contextmanager
def running():
    coord = v1.Coordinator()
    v1.start_queue_runners(coord=coord)
    try:
        yield coord
    finally:
        coord.request_stop()
        coord.join()


def drain(fetches):
    with v1.open_batches(fetches) as batches:
        return list(batches)
