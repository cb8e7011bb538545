from __future__ import annotations

import uuid
from typing import Any

import torch

from stepwell._arguments import integer
from stepwell.summary._event_writer import scalar_of
from stepwell.summary._images import pixels_of
from stepwell.summary._tracker import TrackerWriter

_STEP = "global_step"


class WandbWriter(TrackerWriter):
    """Sends a session's values to Weights & Biases. A restart goes on with the same tracked run.

    Curves are drawn against `global_step`. W&B's own step can only rise, so it would drop the
    steps that a restart or a rollback makes again.

    Args:
        project: The project. By default it is W&B's own choice.
        run_id: The id of the tracked run, in place of the one that the folder remembers.
        **options: Passed to `wandb.init`, such as `entity`, `name`, `config` or `mode`. The name
            is by default that of the session's folder.

    Raises:
        ImportError: `wandb` is not installed.

    Example:
        >>> hook = sw.hooks.Summaries(writers=[sw.summary.WandbWriter("digits")])
    """

    _package = "wandb"

    def __init__(
        self, project: str | None = None, *, run_id: str | None = None, **options: Any
    ) -> None:
        super().__init__(run_id or options.pop("id", None))
        self._options = {"project": project, **options}
        self._row: dict[str, Any] = {}  # the values of one step

    def scalar(self, name: str, value: Any, step: int) -> None:
        """Record a number. A step's values are sent together, once a later one has any.

        Args:
            name: The curve's name.
            value: A number, or a tensor of one element.
            step: The step that it belongs to.
        """
        self._add(name, scalar_of(name, value), step)

    def histogram(self, name: str, values: Any, step: int) -> None:
        """Record how the finite ones among `values` are spread.

        Args:
            name: The histogram's name.
            values: A tensor, an array or a list.
            step: The step that it belongs to.
        """
        flat = torch.as_tensor(values).detach().to_dense().flatten().cpu().double()
        if len(finite := flat[flat.isfinite()]):
            self._add(name, self._library.Histogram(finite.numpy()), step)

    def image(self, name: str, image: Any, step: int) -> None:
        """Record a picture.

        Args:
            name: The name to show it under.
            image: A tensor or an array, as `EventWriter.image` takes it.
            step: The step that it belongs to.
        """
        self._add(name, self._library.Image(pixels_of(name, image)), step)

    def flush(self) -> None:
        """Hand the values so far to W&B's own process."""
        if self._row:
            with self._sending():
                self._send()

    def _add(self, name: str, value: object, step: int) -> None:
        step = integer("step", step)
        with self._sending():
            if self._row.get(_STEP) != step:
                self._send()
            self._row |= {name: value, _STEP: step}

    def _send(self) -> None:
        row, self._row = self._row, {}
        if row:
            self._run.log(row)

    def _begin(self, run_id: str | None, default_name: str | None) -> str:
        own = dict(id=run_id or uuid.uuid4().hex[:16], resume="allow", reinit="create_new")
        name = None if run_id else default_name  # it may have been renamed since
        self._run = self._library.init(**{"name": name, **own, **self._options})
        self._run.define_metric("*", step_metric=_STEP)
        return str(self._run.id)

    def _end(self, *, is_cut_short: bool) -> None:
        self._send()
        self._run.finish(exit_code=int(is_cut_short))

    def _errors(self) -> type[Exception]:
        kind: type[Exception] = self._library.Error
        return kind
