import _thread
import itertools
import sys
import threading
import traceback
from unittest import mock

import pytest
import torch

from stepwell import v1
from stepwell.data._waiting import poll
from stepwell.errors import CancelledError, OutOfRangeError, StepwellError
from stepwell.v1._queues import buffer
from tests.helpers import run_python
from tests.v1.threads import drain, in_thread, no_hang_or_stray_thread, running  # noqa: F401


def waiting(queue, writers=0, readers=0):
    state = queue._buffer
    poll(lambda: (len(state._offers), len(state._requests)) == (writers, readers))


def faulty(good):
    yield from range(good)
    raise KeyError("bad record")


def test_a_stop_while_a_queue_is_full_wakes_the_waiters():
    full, empty = v1.FIFOQueue(2, int), v1.FIFOQueue(2, int)
    v1.add_queue_runner(v1.QueueRunner(full, [full.enqueue(1)] * 3))
    v1.add_queue_runner(v1.QueueRunner(empty, [lambda: coord.wait_for_stop()]))
    coord = v1.Coordinator()
    threads = v1.start_queue_runners(None, coord)
    reader = in_thread(empty.dequeue())
    waiting(full, writers=3)
    waiting(empty, readers=1)
    coord.request_stop()
    coord.join()
    assert [thread.is_alive() for thread in threads] == [False] * 6
    assert isinstance(reader.exception(), OutOfRangeError)
    assert full.dequeue_many(2)().tolist() == [1, 1]


@pytest.mark.parametrize("alone", [True, False])
def test_a_read_with_no_producer_started_is_an_error(alone, monkeypatch):
    monkeypatch.setattr(buffer, "_alone", lambda: alone)
    monkeypatch.setattr(buffer, "_PATIENCE_SECONDS", 1e6 if alone else 0.01)
    batch = v1.batch([v1.range_input_producer(4, 1, shuffle=False).dequeue()], 4)
    with pytest.raises(StepwellError, match=r"'batch' holds 0 of the 4 .* start_queue_runners"):
        batch()
    monkeypatch.undo()
    assert drain(batch)[0].tolist() == [0, 1, 2, 3]


def test_a_reader_may_come_just_before_the_start(monkeypatch):
    monkeypatch.setattr(buffer, "_PATIENCE_SECONDS", 1e6)
    queue = v1.range_input_producer(1)
    reader = in_thread(queue.dequeue())
    waiting(queue, readers=1)
    with running():
        assert reader.result() == 0


@pytest.mark.parametrize("coordinated", [True, False])
def test_a_producers_error_is_raised_in_the_trainer(coordinated):
    inner = v1.batch([v1.op(faulty(0))], 2, num_threads=2)
    outer = v1.shuffle_batch([inner], 2, 10, 2, num_threads=2)
    coord = v1.Coordinator() if coordinated else None
    v1.start_queue_runners(coord=coord)
    with pytest.raises(KeyError, match="bad record") as caught:
        outer()
    assert "faulty" in [frame.name for frame in traceback.extract_tb(caught.tb)]
    if coordinated:
        with pytest.raises(KeyError, match="bad record"):
            coord.join()


def test_what_came_before_an_error_can_be_read():
    queue = v1.FIFOQueue(9, int)
    runner = v1.QueueRunner(queue, [queue.enqueue(v1.op(faulty(2)))])
    [thread] = runner.create_threads(None, start=True)
    thread.join()
    assert queue.dequeue_many(2)().tolist() == [0, 1]
    with pytest.raises(KeyError) as caught:
        queue.dequeue()()
    assert runner.exceptions_raised == [caught.value]


def test_an_error_in_the_block_stops_the_threads():
    with pytest.raises(ZeroDivisionError), v1.open_batches(v1.batch([1], 2)) as batches:
        int(next(batches)[0]) / 0


def test_a_runner_closes_its_queue_when_its_last_op_ends():
    queue, release = v1.FIFOQueue(9, int), threading.Event()

    def late():
        release.wait()
        queue.enqueue(5)()
        raise EOFError

    ops = [queue.enqueue(v1.op(iter([1]))), late]
    runner = v1.QueueRunner(queue, ops, queue_closed_exception_types=(OutOfRangeError, EOFError))
    v1.add_queue_runner(runner, "mine")
    assert v1.start_queue_runners() == []
    first, _ = v1.start_queue_runners(collection="mine")
    first.join()
    assert runner.create_threads(None) == []
    assert not queue.is_closed()()
    release.set()
    assert list(queue) == [1, 5]
    assert runner.create_threads(None) == []


def test_a_runner_uses_the_ops_that_it_is_given():
    queue, calls = v1.FIFOQueue(1, int), []
    close, cancel = (lambda: calls.append("close")), (lambda: calls.append("cancel"))
    v1.add_queue_runner(v1.QueueRunner(queue, [v1.op(iter(()))], close, cancel))
    with running():
        poll(lambda: calls)
    assert (calls, queue.is_closed()()) == (["close", "cancel"], False)


@pytest.mark.parametrize("cancel", [True, False])
def test_closing_while_writers_wait(cancel):
    queue = v1.FIFOQueue(2, int)
    first = in_thread(queue.enqueue_many([[0, 1, 2, 3]]))
    waiting(queue, writers=1)
    second = in_thread(queue.enqueue(4))
    waiting(queue, writers=2)
    queue.close(cancel)()
    assert list(queue) == list(range(2 if cancel else 5))
    outcomes = {type(writer.exception()) for writer in (first, second)}
    assert outcomes == {CancelledError if cancel else type(None)}


def test_readers_are_served_in_their_order():
    queue = v1.FIFOQueue(2, int)
    large = in_thread(queue.dequeue_many(5))
    waiting(queue, readers=1)
    small = in_thread(queue.dequeue())
    waiting(queue, readers=2)
    for number in range(6):
        queue.enqueue(number)()
    assert (large.result().tolist(), small.result()) == ([0, 1, 2, 3, 4], 5)


def test_a_shuffling_queue_keeps_its_reserve_until_it_is_closed():
    queue = v1.RandomShuffleQueue(10, 3, int)
    queue.enqueue_many([[0, 1, 2, 3]])()
    reader = in_thread(queue.dequeue_many(2))
    waiting(queue, readers=1)
    assert queue.size()() == 4
    queue.close()()
    assert sorted([*reader.result(), *queue]) == [0, 1, 2, 3]


@pytest.mark.parametrize("kind", ["read", "write", "stop", "join", "iterator"])
def test_ctrl_c_interrupts_a_wait_and_nothing_is_lost(kind):
    queue, coord = v1.FIFOQueue(2, int), v1.Coordinator()
    queue.enqueue_many([[0, 1]])()
    entered = threading.Event()
    busy = v1.op(entered.set() or coord.wait_for_stop() for _ in range(1))
    looper = v1.LooperThread.loop(coord, None, busy)
    entered.wait()
    wait = dict(
        read=queue.dequeue_many(3),
        write=queue.enqueue(2),
        stop=coord.wait_for_stop,
        join=coord.join,
        iterator=busy,
    )[kind]

    def interrupted():
        # This wakes no blocked call, like a signal on Windows, or one that another thread got.
        threading.Timer(0.03, _thread.interrupt_main).start()
        wait()

    with pytest.raises(KeyboardInterrupt):
        interrupted()
    assert looper.is_alive()
    coord.request_stop()
    coord.join()
    queue.close()()
    assert list(queue) == [0, 1]


def test_a_batch_takes_the_lock_once():
    queue = v1.FIFOQueue(100, int)
    queue.enqueue_many([range(100)])()
    real = queue._buffer._lock
    with mock.patch.object(queue._buffer, "_lock", mock.MagicMock()) as lock:
        lock.__enter__.side_effect, lock.__exit__.side_effect = real.__enter__, real.__exit__
        assert queue.dequeue_many(64)().tolist() == list(range(64))
    assert lock.__enter__.call_count == 1


@pytest.fixture
def frequent_switches():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


@pytest.mark.usefixtures("frequent_switches")
@pytest.mark.parametrize("capacity", [3, 50])
@pytest.mark.parametrize("shuffle", [False, True])
def test_many_threads_lose_and_repeat_nothing(capacity, shuffle):
    numbers = torch.arange(401)
    pair = v1.slice_input_producer([numbers, list(map(str, range(401)))], 3, capacity=capacity)
    last = dict(capacity=capacity, allow_smaller_final_batch=True)
    small = v1.batch(pair, 4, num_threads=6, **last)
    join = v1.shuffle_batch_join if shuffle else v1.batch_join
    reserve = dict(min_after_dequeue=capacity - 1) if shuffle else {}
    batch = join([small] * 5, 7, enqueue_many=True, **last, **reserve)

    def read():
        pairs = []
        try:
            while True:
                pairs += zip(*v1.run(batch), strict=True)
        except OutOfRangeError:
            return pairs

    with running():
        readers = [in_thread(read) for _ in range(4)]
        pairs = list(itertools.chain.from_iterable(reader.result() for reader in readers))
    assert all(number == int(text) for number, text in pairs)
    assert sorted(int(text) for _, text in pairs) == sorted(numbers.tolist() * 3)


def test_a_lone_thread_is_told_and_python_ends_with_runners_going():
    code = """
        import sys, torch
        from stepwell import data, v1
        from stepwell.errors import StepwellError

        queue = v1.FIFOQueue(1, int)
        for op in queue.dequeue(), queue.enqueue_many([[1, 2]]):
            try:
                op()
            except StepwellError as error:
                print(error)
        square = torch.ones(200, 200)
        batch = v1.batch([lambda: (square @ square).sum()], 2, num_threads=3, capacity=10**6)
        v1.start_queue_runners(coord=v1.Coordinator())
        batch()
        assert "numba" not in sys.modules
    """
    empty, full = run_python(code).splitlines()
    assert "no thread is filling it" in empty
    assert "no other thread to read it" in full
