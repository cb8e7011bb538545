"""Builds a job's model, data and optimizer, and trains them in a Session."""

from __future__ import annotations

import itertools
import json
import random
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch.nn import Module
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from stepwell import _filesystem as fs
from stepwell import hooks, schedules
from stepwell._messages import listed
from stepwell._rng import state as rng
from stepwell.data._parts import Parts
from stepwell.errors import SettingsError
from stepwell.hook import Hook
from stepwell.jobs import _scoring
from stepwell.jobs._graph import GraphBatch
from stepwell.jobs._hooks import PREFIX
from stepwell.jobs._instances import Instances
from stepwell.jobs._job import Job
from stepwell.jobs._length import last_step, remarks
from stepwell.jobs._logging import log_line
from stepwell.jobs._optimizer import ApplyJobSettings
from stepwell.jobs._problems import from_users_code
from stepwell.jobs._record import Record
from stepwell.jobs._schedule import Rate
from stepwell.jobs._warm_start import warm_start
from stepwell.jobs._workers import Worker
from stepwell.session import Session
from stepwell.session._hook_context import context_of
from stepwell.session._precision import Precision

RESULT = "result.json"  # there only while the run is finished
_NEVER = 2**53  # a period that leaves only the last step
_THE_CHIEFS = (hooks.EarlyStopping, hooks.Logging, hooks.Profiler)


class Result(NamedTuple):
    step: int
    metrics: dict[str, float]


class Run:
    """Makes the calls that a Python program would, in order: seeds, model, loss, data, the rest."""

    def __init__(self, job: Job, worker: Worker | None = None) -> None:
        self.job, settings, problems = job, job.settings, job.problems
        self.worker = worker = worker or Worker()
        worker.join(job.cluster, job.device)
        if settings.threads is not None:
            torch.set_num_threads(settings.threads)
        model = build_model(job)
        # Sharding moves the model a unit at a time, but only once its layers have their shapes.
        stays = worker.shards(job.cluster) and not any(map(is_lazy, model.parameters()))
        self.model: Module = model if stays else model.to(job.device)
        if not model.training:  # as from_pretrained leaves it
            model.train()
        self.instances = Instances(job)
        self.data: Iterable[Any] = []
        self._held_out: Iterable[Any] = []
        whole: Iterable[Any] = []
        with problems.catching("data"):
            whole = job.data.build(settings.seed, problems)
            self.data = worker.share_of(whole, job.cluster)
        self._held_out_is_split = False
        if job.evaluation is not None and job.evaluation.data is not None:
            with problems.catching("evaluation.data"), rng.preserved():
                self._take_held_out(job.evaluation.data.build(settings.seed, problems))
        self.first_step = job.graph.first_step if job.graph else 0
        self.steps = last_step(job, worker, self.first_step, whole, self.data)
        self._precision = Precision(settings.precision, self.model.parameters())
        self._trained = self.model  # or what wraps it
        if worker.count > 1 and not problems:
            self._shape_lazy_layers()
        with problems.catching("cluster"):
            worker.shard(self.model, job.cluster, job.device)
        if stays:  # its device is known only now
            self._precision = Precision(settings.precision, self.model.parameters())
        self.optimizers: dict[str, Optimizer] = {}
        self.settings_hooks: list[ApplyJobSettings] = []
        for name, config in job.optimizer.parts().items():
            with problems.catching("schedule"):
                if built := config.build(self.model, self._rate, problems, self.first_step):
                    self.optimizers[name] = built[0]
                    self.settings_hooks.append(built[1])
            problems.raise_any()
        self.optimizer, *others = self.optimizers.values()
        if others and worker.place is not None:
            problems.add("model.optimizer", "parameter servers run one optimizer: name it")
            problems.raise_any()
        _report_layers_in_eval_mode(self.model)
        if settings.compile:
            # The model stays itself, for a loss that reads it. Its compile() skips a Sequential.
            self.model.forward = torch.compile(self.model.forward)
        if job.graph is not None:
            job.graph.count_steps_of(self.optimizer)
        with problems.catching("cluster"):  # only now, when it is known what is frozen
            self._trained = worker.connect(self.model, self.optimizer, job.cluster)
        problems.raise_any()
        if not worker.is_chief:  # for dropout and the like; the weights and the order are shared
            _seed(int(np.random.SeedSequence([settings.seed, worker.rank]).generate_state(1)[0]))

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        """Those of all the optimizers."""
        return [group for each in self.optimizers.values() for group in each.param_groups]

    def minimize(self, session: Session, batch: Any) -> None:
        """Train on a batch of the training data, as it came."""
        loss, weight = self._loss_and_weight(batch)
        session.minimize(loss, weight=weight)

    def evaluate(self, most_batches: int | None = None) -> dict[str, float]:
        """The metrics of the model as it is. The caller sets eval mode and turns gradients off."""
        if (config := self.job.evaluation) is None:
            raise SettingsError(f"{self.job.path}: the job has no [evaluation]")
        data, results = config.data, {}

        def batches() -> Iterable[Any]:
            assert data is not None
            if self.worker.count > 1:  # a shuffle is the same each time, and so after a resume
                Parts(self._held_out).set_epoch(0)
            taken = itertools.islice(self._held_out, most_batches)
            return (data.prepared(batch, self.job.device) for batch in taken)

        with self._precision.autocast(), self.instances.evaluating():
            if config.function is None or config.metrics:
                most = most_batches or config.settings.batches
                results = _scoring.evaluate(
                    self.model,
                    batches(),
                    self.job.loss,
                    config.metrics,
                    most,
                    of_all_ranks=self._held_out_is_split,
                    batch_of=self._batch,
                )
            if config.function is not None:
                own = config.function(self.model, *([batches()] if data else []))
                if not isinstance(own, Mapping):
                    raise SettingsError(f"evaluation.function: it must return a dict, got {own!r}")
                results |= _scoring.numbers("function", own)
        return results

    def session(
        self, directory: fs.Location | None, extra_hooks: Iterable[Hook], **options: Any
    ) -> Session:
        """A session with the job's loop settings, which `options` override, and not its hooks."""
        settings = self.job.settings
        own: dict[str, Any] = dict(
            init=lambda: warm_start(self.job, self.model, self.optimizer),
            max_steps=settings.steps,
            epochs=settings.epochs,
            accumulate=settings.accumulate,
            precision=settings.precision,
            on_nonfinite=settings.on_nonfinite,
            retries=settings.retries,
            summaries=False,
            distributed=self.worker != Worker(),
        )
        if self.worker.place is not None and self.steps is not None:
            own |= dict(max_steps=self.steps, epochs=None)  # or the chief's pace would decide
        settings_hooks = [] if self.worker.only_trains else self.settings_hooks
        buffers = [self.instances] if self.instances.state_dict() else []
        try:
            return Session(
                directory,
                model=self._trained,
                optimizer=self.optimizers if len(self.optimizers) > 1 else self.optimizer,
                data=self.data,
                hooks=[*settings_hooks, *buffers, *extra_hooks],
                **own | options,
            )
        except (TypeError, ValueError) as error:
            if from_users_code(error):
                raise
            raise SettingsError(f"{self.job.path}: {error}") from None

    def train(self, directory: fs.Location | None) -> Result:
        job, worker = self.job, self.worker
        evaluation = None if worker.only_trains else self._evaluation_hook()
        all_hooks = [*([evaluation] if evaluation else []), *(make() for make in job.hooks)]
        if worker.only_trains:
            all_hooks = [hook for hook in all_hooks if not isinstance(hook, _THE_CHIEFS)]
        elif directory is not None:
            all_hooks += [Record(job, self.steps, worker), job.checkpointer()]
            all_hooks += [job.summaries()] if job.settings.summaries.enabled else []
        result_file = directory / RESULT if directory and worker.is_chief else None
        with self.session(directory, all_hooks) as session:
            first_step = session.step
            if result_file is not None and not session.finished:
                fs.of(result_file).remove(result_file)
            for batch in session:
                self.minimize(session, batch)
        metrics = session.losses
        if evaluation is not None:
            if session.step == first_step:  # a finished run, whose evaluation may have changed
                context_of(session).metrics.load_state_dict({})
                evaluation.fire(session)
            found = context_of(session).metrics.logged_after(session.step - 1).items()
            metrics = {n.removeprefix(PREFIX): value for n, value in found if n.startswith(PREFIX)}
        for remark in remarks(job.settings, session.step - self.first_step):
            log_line(remark)
        if not session.finished:
            log_line(
                f"The run is paused ({session.stop_reason}). The same command goes on with it."
            )
        result = Result(session.step, metrics)
        if result_file is not None and session.finished:
            text = json.dumps(result._asdict()) + "\n"
            with fs.waiting_out():
                fs.replace_file(result_file, text.encode())
        return result

    def _loss_and_weight(self, values: Any) -> tuple[Any, Any]:
        job = self.job
        batch = self._batch(self._trained, job.data.prepared(values, job.device))
        with self._precision.autocast():
            loss, weight = job.loss.weighted(batch)
        is_a_part = job.settings.accumulate > 1 or self.worker.is_in_step  # of a step's batches
        if weight is None and is_a_part and self.worker.place is None:  # servers take no weight
            weight = job.loss.tokens(batch)
        return _scoring.checked_loss(loss), weight

    def _batch(self, model: Module, values: Any) -> _scoring.Batch:
        graph = self.job.graph
        return _scoring.Batch(model, values) if graph is None else GraphBatch(graph, model, values)

    def _rate(self, lr: float) -> Rate:
        """The job's schedule spans the steps that the job adds to an imported run."""
        left = None if self.steps is None else self.steps - self.first_step
        rate = self.job.schedule.rate(lr, left)
        if self.first_step and callable(rate):
            return schedules.join([rate(0), rate], [self.first_step])
        return rate

    def _take_held_out(self, data: Any) -> None:
        """What a user's function returns cannot be combined, so every worker gives it all."""
        job, worker = self.job, self.worker
        assert job.evaluation is not None
        if worker.is_in_step and job.evaluation.function is None:
            self._held_out, self._held_out_is_split = worker.share_of(data, job.cluster), True
            return
        self._held_out = data
        if worker.is_in_step:
            (parts := Parts(data)).assume_rank(0, 1)
            self._held_out_is_split = parts.are_split() or not job.cluster.settings.split_data

    def _shape_lazy_layers(self) -> None:
        """Workers can share only weights that have a shape."""
        if any(map(is_lazy, self.model.parameters())):
            modes = [(module, module.training) for module in self.model.modules()]
            self.model.eval()
            with torch.no_grad(), self.instances.evaluating():
                for batch in itertools.islice(self.data, 1):
                    self._loss_and_weight(batch)
            for module, mode in modes:
                module.training = mode

    def _evaluation_hook(self) -> hooks.Evaluation | None:
        if self.job.evaluation is None:
            return None
        settings = self.job.evaluation.settings
        return hooks.Evaluation(
            lambda _: self.evaluate(),
            every_steps=settings.every_steps or _NEVER,
            every_seconds=settings.every_seconds,
            every_epochs=settings.every_epochs,
            averaged=bool(settings.averaged),
            at_start=settings.at_start,
            prefix=PREFIX,
        )


def _report_layers_in_eval_mode(model: Module) -> None:
    """They stay so, as the user may mean it. But a wrapped pretrained model is so by accident."""
    names = [
        f"{name}.{key}".lstrip(".")
        for name, parent in model.named_modules()
        for key, child in parent.named_children()
        if parent.training and not child.training
        if any(param.requires_grad for param in child.parameters())
    ]
    if names:
        log_line(
            f"These layers train in eval mode, without dropout or new batch statistics: "
            f"{listed(names, 5)}. If that is not meant, have the model's function call train()."
        )


def build_model(job: Job) -> Module:
    """The model as a run begins with it."""
    _seed(job.settings.seed)
    model = job.model()
    if not isinstance(model, Module):
        job.problems.add("model.function", f"it must return a torch.nn.Module, got {model!r}")
        job.problems.raise_any()
    return cast(Module, model)


def _seed(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed % 2**64)
