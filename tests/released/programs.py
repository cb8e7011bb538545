"""Training programs. Each takes its run's folder, and returns all that it ended with."""

import json
import random

import numpy as np
import torch
from click.testing import CliRunner
from torch.utils.data import DataLoader, DistributedSampler

import stepwell as sw
from stepwell import v1
from stepwell.cli import main
from tests.released.parts import Jittered, Model, Pause, Stream, Tally, plain, points, squared_error

PAUSE, STEPS = 6, 15
JOB = f"""
steps = {STEPS}
accumulate = 2
device = "cpu"
model = "tests.released.parts:Model"
loss = "tests.released.parts:squared_error"
data = {{ function = "tests.released.parts:points", arguments.count = 20, batch_size = 2 }}
optimizer = {{ name = "AdamW", lr = 0.1, clip_norm = 1.0, ema_decay = 0.5 }}
schedule = {{ name = "polynomial_decay", warmup_steps = 2 }}
evaluation = {{ data.arguments.count = 4, every_steps = 3 }}
checkpoints = {{ every_steps = 3, keep = 1, keep_best = "loss" }}
hooks = [
    {{ name = "EarlyStopping", metric = "loss", patience = 9 }},
    {{ name = "tests.released.parts:Tally" }},
    {{ name = "tests.released.parts:Pause" }},
]
"""


def _seed():
    seed = sw.distributed.rank()
    for seeder in (torch.manual_seed, np.random.seed, random.seed):
        seeder(seed)


def _adamw(model, **options):
    rate = sw.schedules.warmup(sw.schedules.polynomial_decay(0.1, STEPS), 2, start=0.01)
    return sw.optim.AdamW(model.parameters(), lr=rate, ema_decay=0.5, **options)


def _train(folder, model, optimizer, data, *, spoil=(), saving=None, **options):
    """`spoil` has the steps whose batches are made NaN, the first time that each is tried."""

    def evaluate(session):  # best at step 3, so that patience is part spent at the pause
        x, y = points(2).tensors
        return {"loss": squared_error(model(x), y), "distance": abs(session.step - 3)}

    tally, batches, spoil = Tally(), [], set(spoil)
    hooks = [
        sw.hooks.Evaluation(evaluate, every_steps=3, averaged=hasattr(optimizer, "averaged")),
        sw.hooks.EarlyStopping("eval/distance", patience=3),
        sw.hooks.Checkpointer(every_steps=3, keep=1, keep_best="eval/distance", **saving or {}),
        sw.hooks.Throughput(every_steps=3),
        sw.hooks.Logging(every_steps=3, write=lambda line: None),
        tally,
        Pause(),
    ]
    options = dict(model=model, optimizer=optimizer, data=data, max_steps=STEPS) | options
    with sw.Session(folder, **options, hooks=hooks, progress=False) as session:
        first = session.step
        for x, y in session:
            batches.append(y)
            if session.step in spoil:
                spoil.remove(session.step)
                y = y * torch.nan
            with session.autocast():
                loss = squared_error(model(x), y)
            session.minimize(loss)
    return plain(
        {
            "first step": first,
            "last step": session.step,
            "epoch": session.epoch,
            "batches": batches,
            "losses": tally.seen,
            "evaluation": session.metrics["eval/loss"],
            "best step": sw.load_checkpoint(sw.best_checkpoint(folder)).step,
            "weights": list(model.state_dict().values()),
            "slots": [optimizer.state[param]["exp_avg_sq"] for param in model.parameters()],
            "draws": [torch.rand(1), np.random.rand(), random.random()],
        }
    )


def _shuffled(**options):
    return DataLoader(Jittered(*points(20).tensors), 2, shuffle=True, **options)


def native(folder):
    _seed()
    model = Model()
    return _train(folder, model, _adamw(model, clip_norm=1.0), _shuffled(), accumulate=2)


def tensorflow_format(folder):
    _seed()
    model = Model()
    optimizer, saving = _adamw(model, convention="tensorflow"), {"format": "tensorflow"}
    return _train(folder, model, optimizer, _shuffled(), accumulate=2, saving=saving)


def workers(folder):
    _seed()
    model = Model()
    data = _shuffled(num_workers=2, persistent_workers=True, multiprocessing_context="fork")
    return _train(folder, model, _adamw(model), data, accumulate=2)


def stream(folder):
    _seed()
    model = Model()
    optimizer = _adamw(model, state_dtype=torch.bfloat16, stochastic_rounding=True)
    return _train(folder, model, optimizer, DataLoader(Stream(), 2), precision="float16")


def iterator(folder):
    _seed()
    model = Model()
    return _train(folder, model, _adamw(model), iter(DataLoader(points(40), 2, shuffle=True)))


def records(folder):
    _seed()
    if not (file := folder.with_suffix(".tfrecord")).exists():
        with sw.data.TFRecordWriter(file) as writer:
            for x, y in points():
                writer.write({"x": x, "y": y})

    class Pairs:
        def __init__(self):
            self.records = sw.data.TFRecordDataset(file, batch_size=2, shuffle=True)

        def __iter__(self):
            return ((batch["x"], batch["y"]) for batch in self.records)

    model = Model()
    return _train(folder, model, _adamw(model), Pairs())


def skipped_steps(folder):
    _seed()
    model = Model()
    return _train(folder, model, _adamw(model), _shuffled(), spoil=[4, 7], on_nonfinite="skip")


def rolled_back(folder):
    _seed()
    model = Model()
    spoil = [4, 7] if Pause.step else [7]
    return _train(folder, model, _adamw(model), _shuffled(), spoil=spoil, on_nonfinite="rollback")


def job(folder):
    (file := folder.with_suffix(".toml")).write_text(JOB)
    result = CliRunner().invoke(main, ["train", str(file), "--json", "--dir", str(folder)])
    assert result.exit_code == 0, (result.output, result.exception)
    report = json.loads(result.stdout)
    weights = [dict(sw.load_checkpoint(folder, averaged=each)) for each in (False, True)]
    best = sw.load_checkpoint(sw.best_checkpoint(folder)).step
    return plain({"last step": report["step"], "best step": best, "weights": weights})


def monitored(folder):
    v1.reset_default_graph()
    model, (x, y), step = Model().eval(), points(2).tensors, v1.get_or_create_global_step()
    optimizer = v1.AdamOptimizer(v1.polynomial_decay(0.1, step, STEPS))
    train_op = v1.op(lambda: optimizer.minimize(squared_error(model(x), y), step))
    with v1.MonitoredTrainingSession(
        checkpoint_dir=str(folder),
        scaffold=v1.Scaffold(saver=model),
        hooks=[v1.StopAtStepHook(last_step=Pause.step or STEPS)],
    ) as session:
        first = int(step)
        while not session.should_stop():
            session.run(train_op)
    v1.reset_default_graph()
    return plain({"first step": first, "last step": step, "weights": model.state_dict()})


def plain_ranks(folder):
    _seed()
    model, data = Model(), sw.distributed.split(_shuffled(drop_last=True))
    return _train(folder, model, _adamw(model, clip_norm=1.0), data, accumulate=2)


def replicated(folder):
    _seed()
    model, data = sw.distributed.replicate(Model()), points(20)
    data = DataLoader(data, 2, sampler=DistributedSampler(data))
    return _train(folder, model, _adamw(model, clip_norm=1.0), data, accumulate=2)


def sharded(folder):
    _seed()
    model, data = sw.distributed.shard(Model()), sw.distributed.split(_shuffled(drop_last=True))
    return _train(folder, model, _adamw(model, clip_norm=1.0), data, accumulate=2)


ALONE = [
    *(native, tensorflow_format, workers, stream, iterator, records),
    *(skipped_steps, rolled_back, job, monitored),
]
ON_TWO_RANKS = [plain_ranks, replicated, sharded]
