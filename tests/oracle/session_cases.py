"""Monitored sessions and supervisors at work, for TensorFlow and for `stepwell.v1` alike.

A case takes a kit, which builds each side's ops, and a folder. It returns all that it saw.
"""

import contextlib
import functools
import glob
import os
import re
import time
from pathlib import Path

CASES = {}
PAGE = Path(__file__).resolve().parents[2] / "docs" / "tensorflow" / "monitored-sessions.md"
STATUS = {1: "start", 2: "stop", 3: "checkpoint"}


def case(name, **options):
    def register(function):
        CASES[name] = functools.partial(function, **options)
        return function

    return register


@contextlib.contextmanager
def noting_errors(kit, log):
    try:
        yield
    except Exception as error:
        kinds = [("recoverable", kit.Recoverable), ("end", kit.OutOfRange), ("late", kit.Late)]
        kinds += [(k.__name__, k) for k in (ValueError, TypeError, KeyError, RuntimeError)]
        log.append(["raised", next(name for name, kind in kinds if isinstance(error, kind))])


def plain(value):
    if isinstance(value, dict):
        return {key: plain(part) for key, part in value.items()}
    if isinstance(value, (list, tuple)):
        return [plain(part) for part in value]
    return value.tolist() if hasattr(value, "tolist") else value


def spy(kit, log, name, fetches=None, feed=None, **acts):
    """A hook that logs its calls. `acts` maps a moment to {nth call: what to do with context}."""
    counts = {}

    def note(moment, argument, *seen):
        log.append([name, moment, *plain(seen)])
        counts[moment] = counts.get(moment, 0) + 1
        acts.get(moment, {}).get(counts[moment], lambda _: None)(argument)

    class Spy(kit.train.SessionRunHook):
        def begin(self):
            note("begin", None)

        def after_create_session(self, session, coord):
            self.coord = coord
            note("create", coord, session.run(kit.train.get_global_step()))

        def before_run(self, context):
            note("before", context, context.original_args.feed_dict is not None)
            return kit.train.SessionRunArgs(fetches, feed) if fetches is not None or feed else None

        def after_run(self, context, values):
            note("after", context, values.results, context.stop_requested)

        def end(self, session):
            note("end", None, session.run(kit.train.get_global_step()))

    return Spy()


def raises(error):
    def act(_):
        raise error

    return act


def report(coord, error):
    with coord.stop_on_exception():
        raise error


def on_disk(kit, folder):
    state = kit.train.get_checkpoint_state(folder)
    listed = [os.path.basename(path) for path in state.all_model_checkpoint_paths] if state else []
    files = glob.glob(os.path.join(folder, "*.index"))
    weights = {os.path.basename(f): float(kit.train.load_variable(f[:-6], "w")) for f in files}
    return dict(listed=listed, weights=weights, events=events(kit, folder))


def events(kit, folder):
    found = []
    for path in glob.glob(os.path.join(folder, "events.*")):
        for event in kit.train.summary_iterator(path):
            found += [[value.tag, event.step] for value in event.summary.value]
            if event.HasField("session_log"):
                found.append([STATUS[event.session_log.status], event.step])
    return sorted(found)


@case("fetches and feeds are merged")
def merged(kit, folder):
    log, m = [], kit.model()
    x, y, count = kit.placeholder(), kit.placeholder(), kit.counter(9)
    total = kit.add(x, y)
    first = spy(kit, log, "a", {"sum": total, "nest": [count, (x,)]}, {y: 10.0})
    stopper = spy(kit, log, "b", after={2: lambda context: context.request_stop()})
    hooks = [first, stopper, spy(kit, log, "c", count)]
    with kit.train.MonitoredSession(hooks=hooks) as session:
        while not session.should_stop():
            log.append(plain(session.run([m.train, {"n": count}, total], {x: 1.0})))
        with noting_errors(kit, log):
            session.run(count)
    log.append([session.should_stop(), session.graph])
    with noting_errors(kit, log):
        session.close()
    return log


@case("one placeholder is fed twice")
def fed_twice(kit, folder):
    log, _, x = [], kit.model(), kit.placeholder()
    for names, own in [("ab", None), ("a", {x: 2.0})]:
        hooks = [spy(kit, log, name, feed={x: 1.0}) for name in names]
        with noting_errors(kit, log), kit.train.MonitoredSession(hooks=hooks) as session:
            session.run(x, own)
    return log


@case("the input ends, singular", kind="SingularMonitoredSession")
@case("the input ends", kind="MonitoredSession")
def input_ends(kit, folder, kind):
    log, _, count = [], kit.model(), kit.counter(2)
    queue = kit.train.range_input_producer(3, num_epochs=1, shuffle=False)
    for source in count, queue.dequeue():
        with getattr(kit.train, kind)(hooks=[spy(kit, log, "a")]) as session:
            while not session.should_stop():
                log.append(plain(session.run(source)))
    return log


@case("errors, singular", kind="SingularMonitoredSession")
@case("errors", kind="MonitoredSession")
def errors(kit, folder, kind):
    log, m = [], kit.model()
    scripts = [
        {moment: {1: raises(error)}}
        for moment in ("begin", "create", "before", "after", "end")
        for error in (KeyError(), kit.recoverable())
    ]
    scripts += [dict(after={2: raises(error)}) for error in (kit.out_of_range(), StopIteration())]
    for acts in scripts:
        hooks = [spy(kit, log, "a", **acts), spy(kit, log, "b")]
        creator = kit.train.ChiefSessionCreator(m.scaffold())
        made = dict(session_creator=creator) if kind[0] == "M" else dict(scaffold=m.scaffold())
        with noting_errors(kit, log), getattr(kit.train, kind)(hooks=hooks, **made) as session:
            for _ in range(2):
                session.run(m.train)
    return log


@case("a thread stops it, singular", kind="SingularMonitoredSession")
@case("a thread stops it", kind="MonitoredSession")
def thread_stops(kit, folder, kind):
    log, m = [], kit.model()
    for error in None, KeyError(), kit.recoverable(), kit.out_of_range():
        hook = spy(kit, log, "a")
        with noting_errors(kit, log), getattr(kit.train, kind)(hooks=[hook]) as session:
            report(hook.coord, error) if error else hook.coord.request_stop()
            with noting_errors(kit, log):
                log.append(session.should_stop())
            log.append(plain(session.run(m.w)))
    return log


@case("recovery goes back to the checkpoint")
def recovery(kit, folder):
    log, m = [], kit.model()
    fault = raises(kit.recoverable())
    hook = spy(kit, log, "a", before={5: fault}, after={9: fault}, create={2: fault})
    with kit.train.MonitoredTrainingSession(
        checkpoint_dir=folder,
        scaffold=m.scaffold(),
        hooks=[hook, kit.train.StopAtStepHook(last_step=10)],
        save_checkpoint_steps=3,
        save_summaries_steps=4,
    ) as session:
        while not session.should_stop():
            session.run(m.train)
        log.append(plain(session.run_step_fn(lambda step_context: step_context.session.run(m.w))))
    return log, on_disk(kit, folder)


@case("step functions")
def step_functions(kit, folder):
    log, m, count = [], kit.model(), kit.counter(9)
    hook = spy(kit, log, "a", before={2: raises(kit.recoverable())})

    class Steps:
        def twice(self, step_context):
            log.append("called")
            return [step_context.run_with_hooks(fetches=count) for _ in range(2)]

    with kit.train.MonitoredSession(hooks=[hook]) as session:
        log.append(plain(session.run_step_fn(Steps().twice)))
        with noting_errors(kit, log):
            session.run_step_fn(lambda context: None)
        session.run_step_fn(lambda step_context: step_context.request_stop())
        log.append("not reached")
    with kit.train.SingularMonitoredSession([hook]) as session:
        log.append(plain(session.raw_session().run(m.w)))
    return [*log, session.raw_session()]


@case("defaults", lasts=[230, 345])
@case("by steps", lasts=[7, 16, 16, 21], save_checkpoint_steps=3, save_summaries_steps=4)
@case("counted", lasts=[5, 12], log_step_count_steps=3, save_checkpoint_secs=1000)
@case("no checkpoints", lasts=[3], save_checkpoint_secs=None, save_summaries_secs=1000)
@case("no summaries", lasts=[3, 5], save_summaries_steps=0, log_step_count_steps=None)
@case("summaries apart", lasts=[3, 5], save_summaries_steps=2, summary_dir="apart")
def training(kit, folder, lasts, **options):
    seen, apart = [], os.path.join(folder, "apart")
    if "summary_dir" in options:
        options["summary_dir"] = apart
    for last in lasts:
        log, m = [], kit.model()

        def saved(_, log=log):
            log.append(os.path.basename(kit.train.latest_checkpoint(folder) or ""))

        with kit.train.MonitoredTrainingSession(
            checkpoint_dir=folder,
            scaffold=m.scaffold(),
            hooks=[spy(kit, log, "all", end={1: saved}), kit.train.StopAtStepHook(last_step=last)],
            chief_only_hooks=[spy(kit, log, "chief", end={1: saved})],
            **options,
        ) as session:
            while not session.should_stop():
                session.run(m.train)
        seen.append([log[:8], log[-4:], on_disk(kit, folder), events(kit, apart)])
    return seen


@case("scaffolds and creators")
def scaffolds(kit, folder):
    log, m, x = [], kit.model(), kit.placeholder()
    names = ("init_op", "ready_op", "ready_for_local_init_op", "local_init_op", "summary_op")
    base = m.scaffold(
        init_fn=lambda scaffold, session: log.append([scaffold is own, plain(session.run(m.w))]),
        local_init_op=kit.call(lambda: log.append("local")),
    )
    own = kit.train.Scaffold(m.initialiser(x), {x: 4.0}, copy_from_scaffold=base)
    log.append([getattr(own, name) is None for name in (*names, "init_fn", "saver")])
    for where in {}, dict(checkpoint_dir=folder), dict(checkpoint_dir=folder):
        with kit.train.ChiefSessionCreator(own, **where).create_session() as session:
            session.run(m.train)
            path = where and m.saver.save(session, os.path.join(folder, "model"), m.step)
            log.append(plain(session.run([m.w, m.step])))
    log.append([getattr(own, name) is None for name in names])
    first = dict(checkpoint_filename_with_path=path[:-1] + "1")
    for where in first, dict(first, checkpoint_dir=folder):
        with noting_errors(kit, log), kit.train.SingularMonitoredSession(None, own, **where) as s:
            log.append(plain(s.run(m.w)))

    class Own(kit.train.SessionCreator):
        def create_session(self):
            log.append("made")
            return kit.train.ChiefSessionCreator(own, **first).create_session()

    with kit.train.MonitoredSession(Own(), [spy(kit, log, "a")]):
        pass
    for make in kit.train.SessionCreator, lambda: kit.train.Scaffold(copy_from_scaffold=3):
        with noting_errors(kit, log):
            make()
    kit.model()
    return log + [
        kit.train.Scaffold.get_or_default("x", "key", lambda n=n: n) for n in (None, 1, 2)
    ]


@case("session managers")
def managers(kit, folder):
    log, m, manager = [], kit.model(), kit.train.SessionManager
    never = kit.names(["w"])
    where = dict(saver=m.saver, checkpoint_dir=folder)
    for attempt in (
        lambda: manager().prepare_session(""),
        lambda: manager(ready_for_local_init_op=never),
        lambda: manager(ready_op=never).prepare_session("", m.init),
        lambda: manager(m.init, ready_for_local_init_op=never).prepare_session("", m.init),
        lambda: manager(ready_op=never, recovery_wait_secs=0.01).wait_for_session("", None, 0.03),
        lambda: manager(recovery_wait_secs=0.01).prepare_session(
            "", wait_for_checkpoint=True, max_wait_secs=0.02, **where
        ),
    ):
        with noting_errors(kit, log):
            attempt()
    log.append(manager().recover_session("", **where)[1])
    with manager().prepare_session(
        "", m.init, init_fn=lambda s: s.run(m.train), **where
    ) as session:
        m.saver.save(session, os.path.join(folder, "model"))
        session.run(m.train)
    with noting_errors(kit, log):
        session.run(m.w)
    for ready in kit.names([]), never:
        session, restored = manager(ready_op=ready).recover_session("", **where)
        log.append([restored, plain(session.run(m.w))])
    return log


@case("a worker waits for the chief")
def worker_waits(kit, folder):
    log, m = [], kit.model()
    master = kit.train.Server.create_local_server().target
    with noting_errors(kit, log):
        kit.train.WorkerSessionCreator(m.scaffold(), master, max_wait_secs=0).create_session()
    with kit.train.MonitoredTrainingSession(master, scaffold=m.scaffold()) as chief:
        chief.run(m.train)
        hooks = dict(hooks=[spy(kit, log, "all")], chief_only_hooks=[spy(kit, log, "chief")])
        with kit.train.MonitoredTrainingSession(master, False, folder, **hooks) as worker:
            worker.run(m.train)
        log.append(plain(chief.run(m.w)))
    return log, os.listdir(folder)


def await_services(kit, step, folder):
    """Each service acts as it starts, in TensorFlow at a moment of its own."""
    deadline = time.time() + 60
    wanted = [[tag, step] for tag in ("checkpoint", "one", "global_step/sec")]
    while any(each not in events(kit, folder) for each in wanted) and time.time() < deadline:
        time.sleep(0.005)


@case("supervisors")
def supervisors(kit, folder):
    seen = []
    for steps in 3, 4, 2, 1:
        log, m = [], kit.model(max_to_keep=2)
        sv = kit.train.Supervisor(
            logdir=folder, saver=m.saver, init_fn=lambda _, a=log: a.append(0)
        )
        with sv.managed_session() as session:
            await_services(kit, kit.train.global_step(session, sv.global_step), folder)
            for _ in range(steps):
                session.run(m.train)
            sv.summary_computed(session, session.run(sv.summary_op), 100 + steps)
            if steps > 1:
                sv.saver.save(session, sv.save_path, sv.global_step)
            log.append(sv.should_stop())
        seen.append([log, sv.should_stop(), on_disk(kit, folder)])
    return seen


@case("supervisors' stops and errors")
def supervisor_stops(kit, folder):
    log, m = [], kit.model()
    worker = kit.train.Supervisor(is_chief=False, logdir=folder, saver=m.saver, local_init_op=None)
    queue = kit.train.range_input_producer(3, num_epochs=1, shuffle=False).dequeue()
    sv = kit.train.Supervisor(saver=m.saver)
    for each in sv, worker:
        names = "is_chief", "save_path", "save_model_secs", "save_summaries_secs", "summary_writer"
        log.append([getattr(each, name) for name in names])
    with sv.managed_session() as session:
        while not sv.should_stop():
            log.append(plain(session.run(queue)))
    with noting_errors(kit, log), sv.managed_session():
        raise KeyError
    with noting_errors(kit, log), sv.managed_session():
        sv.loop(0.01, raises(ValueError()), [None])
        sv.wait_for_stop()
    session = sv.prepare_or_wait_for_session(start_standard_services=False)
    log.append([sv.should_stop(), sv.start_standard_services(session), sv.request_stop()])
    log.append([sv.should_stop(), sv.stop(), plain(session.run(m.w))])
    for call in (
        lambda: sv.summary_computed(None, b""),
        lambda: worker.start_standard_services(None),
    ):
        with noting_errors(kit, log):
            call()
    return log


@case("the basic loop")
def basic_loop(kit, folder):
    log, m = [], kit.model()
    sv = kit.train.Supervisor(logdir=folder, saver=m.saver, save_model_secs=0)
    acts = {3: kit.recoverable(), 6: KeyError(), 7: kit.out_of_range()}

    def step(session, first, second):
        session.run(m.train)
        log.append([first, second, plain(session.run(m.w))])
        if len(log) == 1:
            m.saver.save(session, sv.save_path)
        if len(log) == 5:
            sv.request_stop()
        if len(log) in acts:
            raise acts.pop(len(log))

    for _ in range(3):
        seen = []
        with noting_errors(kit, seen):
            kit.train.basic_train_loop(sv, step, [1], dict(second=2))
        log[-1].append(seen)
    return log


def ported_losses(words):
    """Run the manual's first script that holds `words`."""
    blocks, names = re.findall(r"```python\n(.*?)```", PAGE.read_text("utf-8"), re.DOTALL), {}
    exec(next(block for block in blocks if words in block), names)
    return names["losses"]
