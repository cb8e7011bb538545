"""Public objects in mid-use. Each case has a function that makes one, and one that goes on with it.

Files that an object needs are made in the working folder.
"""

import functools
import pickle
import shutil
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils.data import DataLoader

import stepwell as sw
from stepwell import v1
from tests.released.parts import Model, Stream, Tally, plain, points, ramp, squared_error
from tests.v1.old_runs import old_run


class Case(NamedTuple):
    make: Any
    go_on: Any
    exact: bool  # false where torch multiplies matrices or adds up a tensor


CASES = {}


def case(name, make, go_on, exact=True):
    CASES[name] = Case(make, go_on, exact)


def outcome(name, value):
    torch.manual_seed(0)
    v1.reset_default_graph()
    try:
        return plain(CASES[name].go_on(value))
    finally:
        v1.reset_default_graph()


class Pickler(pickle.Pickler):
    """Writes paths as relative to the working folder, and is otherwise the stock one."""

    def persistent_id(self, value):
        if isinstance(value, str | Path) and str(Path.cwd()) in str(value):
            return isinstance(value, Path), str(value).split(str(Path.cwd()))
        return None


class Unpickler(pickle.Unpickler):
    def persistent_load(self, key):
        is_path, pieces = key
        return (Path if is_path else str)(str(Path.cwd()).join(pieces))


# Optimizers


class Signum(sw.optim.FusedOptimizer):
    def __init__(self, params, lr, **options):
        super().__init__(params, dict(lr=lr), **options)

    def rule(self, w, g, s, h):
        s.mean = 0.5 * s.mean + g
        return w - h.lr * sw.optim.rules.sign(s.mean) / s.step


def _steps(optimizer, turns=(2, 3, 5)):
    params = [param for group in optimizer.param_groups for param in group["params"]]
    for turn in turns:
        for param in params:
            param.grad = ramp(*param.shape, turn=turn).to(param.dtype)
            if isinstance(optimizer, sw.optim.SparseAdam):
                param.grad = param.grad.to_sparse(1)
        optimizer.step()
    return params


def _optimizer(kind, dtype=torch.float32, lr=0.125, **options):
    named = [(name, nn.Parameter(ramp(2, 3).to(dtype))) for name in ("weight", "bias")]
    optimizer = kind([{"params": named[:1]}, {"params": named[1:], "lr": 0.25}], lr=lr, **options)
    if options.get("track_updates"):
        optimizer.set_mask(named[0][1], ramp(2, 3) > 0)
    _steps(optimizer, [7, 11])
    if options.get("skip_nonfinite"):
        named[0][1].grad[0, 0] = torch.nan
        optimizer.step()
    return optimizer


def _more_steps(optimizer):
    params = _steps(optimizer)
    found = [params, optimizer.skipped_steps, [group["lr"] for group in optimizer.param_groups]]
    type(optimizer).load_state_dict(optimizer, optimizer.state_dict())
    return [plain(found), _steps(optimizer)]


def _more_steps_with_options(optimizer):
    found = [_more_steps(optimizer), optimizer.grad_norm]
    first = optimizer.param_groups[0]["params"][0]
    with optimizer.averaged():
        found.append(first.clone())
    return [*found, optimizer.last_update(first)]


_SETTINGS = {
    "Adadelta": {},
    "Adagrad": dict(lr_decay=0.5),
    "AdagradDA": dict(l1=0.01),
    "Adam": dict(amsgrad=True, weight_decay=0.5),
    "AdamW": {},
    "Ftrl": dict(l1=0.01),
    "LAMB": dict(weight_decay=0.5, exclude_from_weight_decay=["bias"]),
    "LARS": dict(weight_decay=0.5, exclude_from_layer_adaptation=["bias"]),
    "ProximalAdagrad": dict(l2=0.5),
    "ProximalSGD": dict(l1=0.01),
    "RMSprop": dict(centered=True, momentum=0.5),
    "SGD": dict(momentum=0.5, nesterov=True),
    "SparseAdam": {},
}
for _name, _settings in _SETTINGS.items():
    _make = functools.partial(_optimizer, getattr(sw.optim, _name), **_settings)
    case(f"optim.{_name}", _make, _more_steps)
case("optim.own-rule", lambda: _optimizer(Signum), _more_steps)
case("optim.tensorflow", lambda: _optimizer(sw.optim.Adam, convention="tensorflow"), _more_steps)
case(
    "optim.options",
    lambda: _optimizer(
        sw.optim.AdamW,
        lr=sw.schedules.warmup(sw.schedules.polynomial_decay(0.5, 10), 3),
        **dict(clip_norm=1.0, skip_nonfinite=True, ema_decay=0.75, ema_warmup=True),
        **dict(update_clip_norm=0.125, track_updates=True),
    ),
    _more_steps_with_options,
)
case(
    "optim.rounding",
    lambda: _optimizer(
        sw.optim.AdamW, torch.bfloat16, state_dtype=torch.bfloat16, stochastic_rounding=True, seed=3
    ),
    _more_steps,
)
case(
    "optim.noise",
    lambda: _optimizer(sw.optim.SGD, gradient_noise=0.5, clip_value=0.5),
    _more_steps,
    exact=False,
)


def _moving_average():
    model, average = Model(), sw.optim.ExponentialMovingAverage(0.75, zero_debias=True)
    average.apply(model)
    return model, average


def _averaged_again(pair):
    model, average = pair
    with torch.no_grad():
        model.scale.mul_(2)
    average.apply(model)
    return average.state_dict()


case("optim.moving-average", _moving_average, _averaged_again, exact=False)

# Schedules


def _schedules():
    s = sw.schedules
    cosine = s.cosine_decay(0.5, 20, 0.1)
    return [
        *(cosine, s.cosine_decay_restarts(0.5, 4), s.exponential_decay(0.5, 4, 0.5, True)),
        *(s.floor(cosine, 0.25), s.inverse_time_decay(0.5, 4, 0.5), s.join([0.5, cosine], [4])),
        *(s.linear_cosine_decay(0.5, 20), s.natural_exp_decay(0.5, 4, 0.5)),
        *(s.noisy_linear_cosine_decay(0.5, 20, seed=1), s.piecewise_constant([4], [0.5, 0.25])),
        *(s.polynomial_decay(0.5, 8, cycle=True), s.shifted_piecewise(0.5, 20, 0.5)),
        s.warmup(cosine, 4, start=0.1),
    ]


case("schedules", _schedules, lambda all_: [[s(0), s(3), s(17), repr(s)] for s in all_], False)

# Data


def _records(**options):
    with sw.data.TFRecordWriter("points.tfrecord") as writer:
        for index, (x, _) in enumerate(points()):
            writer.write({"x": x, "ids": list(range(index % 3)), "word": f"w{index}"})
    features = {
        "x": sw.data.FixedLen(torch.float32, [4]),
        "ids": sw.data.VarLen(torch.int64),
        "word": sw.data.FixedLen(bytes, hash_buckets=10),
    }
    options = dict(features=features, batch_size=4, shuffle=True, seed=2) | options
    return sw.data.TFRecordDataset("points.tfrecord", **options)


def _records_in_mid_epoch():
    list(records := _records())
    next(iter(records))
    restored = _records()
    restored.load_state_dict(records.state_dict())
    return restored


def _read_once(data):
    list(data)
    return data


def _two_epochs(data):
    return [plain(list(data)) for _ in range(2)]


case("data.records", lambda: _read_once(_records()), _two_epochs)
case("data.records-resumed", _records_in_mid_epoch, _two_epochs)
case("data.records-inferred", lambda: _read_once(_records(features=None)), _two_epochs)
case("data.records-of-a-rank", lambda: _records(rank=1, world_size=2), _two_epochs)
case("data.ragged", lambda: next(iter(_records()))["ids"], lambda ragged: ragged)
case(
    "data.vocabulary",
    lambda: [sw.data.Vocabulary(["a", "b"], oov_buckets=3), sw.data.Vocabulary([7, 5])],
    lambda both: [both[0](["b", "other"]), both[1](torch.tensor([5, 6]))],
)


def _split(data):
    from stepwell.distributed._splitting import part_of  # `split`, as rank 1 of 2

    return part_of(data, 1, 2)


def _own_shuffle():
    return DataLoader(points(), 2, sampler=torch.utils.data.RandomSampler(points()))


case("split.loader", lambda: _split(_own_shuffle()), _two_epochs)
case("split.list", lambda: _split(list(range(7))), _two_epochs)
case("split.stream", lambda: _split(DataLoader(Stream(), 2)), _two_epochs)
case("split.with-state", lambda: _split(Stream()), _two_epochs)
case("split.iterator", lambda: _split(iter(range(7))), list)

# Hooks


def _score(session):
    return {"score": session.step % 4}


def _supply(session):
    return {"step": session.step}


def _hooks():
    hooks = sw.hooks
    return [
        hooks.Evaluation(_score, every_steps=2),
        hooks.EarlyStopping("eval/score", patience=3, best_is="max"),
        hooks.Checkpointer(
            every_steps=2, keep_best="eval/score", before_save=_score, after_save=slice
        ),
        *(hooks.Feed(_supply), hooks.Final(_score), Tally(3)),
        hooks.Logging(every_epochs=1, every_seconds=1e6, write=len),
        *(
            hooks.Summaries(every_steps=2, histograms_every_steps=4),
            hooks.Throughput(every_steps=2),
        ),
        *(hooks.StopAfter(hours=1), hooks.StopAtStep(20), hooks.StopOnFile()),
        *(hooks.Profiler(first_step=1000), hooks.WaitForStep(0, int)),
    ]


def _run_with(hooks, folder="run", **options):
    model = Model()
    options |= dict(optimizer=sw.optim.SGD(model.parameters(), 0.125), data=DataLoader(points(), 2))
    with sw.Session(folder, model=model, hooks=hooks, progress=False, **options) as session:
        for x, y in session:
            session.minimize(squared_error(model(x), y))
    scores = [row.step for row in sw.summary.read_scalars(folder) if row.tag == "eval/score"]
    results = [getattr(hook, name, None) for hook in hooks for name in ("result", "seen")]
    return session.step, scores, results


def _used_hooks():
    hooks = [h for h in _hooks() if not isinstance(h, sw.hooks.Summaries | sw.hooks.Checkpointer)]
    _run_with(hooks, "earlier", max_steps=3)
    return hooks


case("hooks", _hooks, functools.partial(_run_with, folder="run"))
case("hooks.used", _used_hooks, functools.partial(_run_with, folder="later", max_steps=9))

# Imported graphs


def _imported(name):
    old_run(name, Path(name))
    return sw.graph.import_run(name)


def _inputs(run):
    found = {}
    for name, given in run.inputs.items():
        if not given.optional:
            shape = [2 if size is None else size for size in given.shape or ()]
            values = ramp(*shape) if shape else torch.tensor(0.5)
            found[name] = values.to(given.dtype) if given.dtype.is_floating_point else values > 0
            found[name] = found[name].to(given.dtype)
    return found


def _graph_steps(parts):
    model, optimizer, inputs = parts
    losses = []
    for _ in range(2):
        optimizer.zero_grad()
        losses.append(model(**inputs).sum())
        losses[-1].backward()
        optimizer.step()
    return losses, [value.double().abs().sum() for value in model.state_dict().values()]


def _training(run):
    inputs = _inputs(run)
    parts = run.module(list(inputs), run.losses), run.optimizer(), inputs
    _graph_steps(parts)
    return parts


for _name in (
    "adam",
    "embedding",
    "functional",
    "nadam",
    "rate_warmed_up",
    "change_norm",
    "average",
):
    case(f"graph.{_name}", lambda name=_name: _training(_imported(name)), _graph_steps, False)


def _without_checkpoint():
    _imported("momentum")
    Path("bare").mkdir()
    with warnings.catch_warnings(action="ignore"):  # that its weights are the initial ones
        return sw.graph.import_run(shutil.copy("momentum/model.meta", "bare"))


case(
    "graph.run",
    _without_checkpoint,
    lambda r: [r.losses, r.module(list(_inputs(r)), r.losses)(**_inputs(r))],
    False,
)
case("graph.inputs", lambda: dict(_imported("sgd").inputs), lambda inputs: inputs)


def _quantized():
    torch.manual_seed(0)
    model = sw.graph.quantize(nn.Sequential(nn.Linear(4, 2)))
    model(ramp(2, 4))
    return model


case("graph.quantized", _quantized, lambda m: [m(ramp(2, 4) / 2), m.state_dict()], exact=False)

# v1


def _v1_steps(parts):
    model, optimizer, step = parts
    for _ in range(2):
        x, y = points(2).tensors
        optimizer.minimize(squared_error(model(x), y), global_step=step, var_list=model)
    slots = [optimizer.get_slot(model.scale, name) for name in optimizer.get_slot_names()]
    return model.state_dict(), step, slots


def _v1_training(name, *arguments):
    step = torch.tensor(0)
    arguments = (step,) if name == "AdagradDA" else arguments
    rate = v1.polynomial_decay(0.125, step, 10) if name == "Adam" else 0.125
    parts = Model().eval(), getattr(v1, f"{name}Optimizer")(rate, *arguments), step
    _v1_steps(parts)
    return parts


_V1 = "Adadelta Adagrad AdagradDA Adam Ftrl GradientDescent LARS ProximalAdagrad RMSProp"
for _name in [*_V1.split(), "ProximalGradientDescent"]:
    case(f"v1.{_name}", functools.partial(_v1_training, _name), _v1_steps)
case("v1.Momentum", lambda: _v1_training("Momentum", 0.5), _v1_steps)


def _adam_opt_steps(parts):
    model, optimizer = parts
    x, y = points(2).tensors
    optimizer.optimize(squared_error(model(x), y))
    return model.state_dict(), optimizer.return_delta_grads(), optimizer.return_means()


def _adam_opt():
    model = Model().eval()
    _adam_opt_steps(parts := (model, v1.AdamOpt(model, masks={"scale": ramp(4) > 0})))
    return parts


case("v1.AdamOpt", _adam_opt, _adam_opt_steps)


def _manager():
    manager = v1.CheckpointManager(v1.Checkpoint(model=Model()), "managed", 2)
    manager.save()
    return manager


case(
    "v1.Checkpoint",
    lambda: v1.Checkpoint(model=Model()),
    lambda checkpoint: sw.list_variables(checkpoint.save("objects/ckpt")),
)
case("v1.CheckpointManager", _manager, lambda m: [m.save(), m.checkpoints])
case(
    "v1.HParams",
    lambda: v1.HParams(rate=0.5, layers=[1, 2]),
    lambda hparams: hparams.parse("rate=2,layers=[3]").values(),
)
case("v1.ClusterSpec", lambda: v1.ClusterSpec({"ps": ["localhost:1"]}), lambda c: c.as_dict())
case(
    "v1.messages",
    lambda: v1.Example(features={"feature": {"a": {"int64_list": {"value": [1]}}}}),
    lambda example: example.SerializeToString(),
)
case(
    "v1.timer",
    lambda: v1.SecondOrStepTimer(every_steps=2),
    lambda timer: timer.should_trigger_for_step(1),
)


def _v1_hooks():
    return [
        v1.StopAtStepHook(num_steps=5),
        v1.CheckpointSaverHook("monitored", save_steps=2),
        v1.StepCounterHook(every_n_steps=2),
        v1.LoggingTensorHook({"one": torch.ones(1)}, every_n_iter=2),
        v1.NanTensorHook(torch.ones(())),
        v1.FinalOpsHook(torch.ones(1)),
        v1.FeedFnHook(dict),
        v1.GlobalStepWaiterHook(0),
    ]


def _monitored(hooks):
    model, step = Model().eval(), v1.get_or_create_global_step()
    x, y = points(2).tensors
    optimizer = v1.GradientDescentOptimizer(0.125)
    train_op = v1.op(lambda: optimizer.minimize(squared_error(model(x), y), step))
    with v1.SingularMonitoredSession(hooks, v1.Scaffold(saver=model)) as session:
        while not session.should_stop():
            session.run(train_op)
    return step, hooks[5].final_ops_values, dict(sw.load_checkpoint("monitored"))


case("v1.hooks", _v1_hooks, _monitored)
case("v1.op", lambda: v1.op(int), v1.run)
case("v1.placeholder", lambda: v1.placeholder(torch.float32, [2]), lambda p: v1.run(p, {p: [1, 2]}))
case("v1.Scaffold", lambda: v1.Scaffold(init_fn=print), lambda scaffold: scaffold.init_op)
case("v1.creator", lambda: v1.ChiefSessionCreator(), lambda creator: type(creator).__name__)
case(
    "v1.sync", lambda: v1.SyncReplicasOptimizer(v1.AdamOptimizer(), 1), lambda c: c.get_slot_names()
)
case("v1.SessionRunArgs", lambda: v1.SessionRunArgs([1], {"a": 2}), lambda arguments: arguments)
case(
    "v1.decays",
    lambda: [
        getattr(v1, name)(0.5, torch.tensor(3), 4, 0.5)
        for name in v1.__all__
        if name.endswith(("l_decay", "e_decay", "p_decay"))
    ],
    lambda rates: [rate() for rate in rates],
    False,
)

# Reports, and other values that are handed out


def _saved_run():
    if not Path("source").exists():
        _run_with([], "source", max_steps=2)
    return "source"


def _ported():
    return sw.porting.save("ported/model.ckpt", Model(), step=3).path


def _shown(value):
    return [value, str(value).replace(str(Path.cwd()), "")]


def _fields(report):
    fields = {name: item for name, item in vars(report).items() if name != "path"}
    return [{name: fields[name] for name in _RELEASED_FIELDS if name in fields}, _shown(report)[1]]


_RELEASED_FIELDS = [
    *("step", "resumes", "matched", "slots", "missing", "left_over"),
    *("notes", "loaded", "skipped", "unused"),
]
case("report.porting", lambda: sw.porting.load(_ported(), Model()), _fields)
case("report.warm-start", lambda: sw.init_from_checkpoint(_saved_run(), Model()), _fields)
case("report.scalars", lambda: sw.summary.read_scalars(_saved_run())[:1], lambda rows: rows)
case("report.vocab-info", lambda: sw.porting.VocabInfo("new", 3, 1, "old"), lambda info: info)
case(
    "report.fit",
    lambda: sw.linear.fit(ramp(8, 2), (ramp(8) > 0).float()),
    lambda fit: [fit.weights, fit.intercept, fit.gap, fit.epochs, fit.converged],
)
case(
    "errors",
    lambda: [getattr(sw.errors, name)("text") for name in sw.errors.__all__],
    lambda errors: [[type(error).__name__, str(error)] for error in errors],
)
