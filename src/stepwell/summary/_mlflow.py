from __future__ import annotations

import os
import re
import time
from collections.abc import Mapping
from typing import Any

from stepwell import _filesystem as fs
from stepwell._arguments import integer
from stepwell.errors import StepwellError
from stepwell.summary._event_writer import scalar_of
from stepwell.summary._images import pixels_of
from stepwell.summary._tracker import TrackerWriter

_PERIOD_SECONDS = 5.0
_MOST_AT_ONCE = 1000  # metrics in a request
_NOT_ALLOWED = re.compile(r"[^\w\-. /]")


class MLflowWriter(TrackerWriter):
    """Sends a session's scalars and images to MLflow. A restart goes on with the same tracked run.

    MLflow cannot forget a value, so one that a restart repeats exactly is not sent again.

    Args:
        experiment: The experiment's name, which is made if need be. By default it is that of
            `MLFLOW_EXPERIMENT_NAME`, or MLflow's own default.
        tracking_uri: The server or the database. By default it is MLflow's current one.
        run_name: The name of a new tracked run. By default it is that of the session's folder.
        run_id: An existing run to write to, in place of the one that the folder remembers.
        params: Settings to record with a new tracked run.
        tags: Tags for a new tracked run.

    Raises:
        ImportError: `mlflow` is not installed.

    Example:
        >>> hook = sw.hooks.Summaries(writers=[sw.summary.MLflowWriter("digits")])
    """

    _package = "mlflow"

    def __init__(
        self,
        experiment: str | None = None,
        *,
        tracking_uri: str | None = None,
        run_name: str | None = None,
        run_id: str | None = None,
        params: Mapping[str, object] | None = None,
        tags: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(run_id)
        self._experiment, self._uri, self._name = experiment, tracking_uri, run_name
        self._params, self._tags = dict(params or {}), dict(tags or {})
        self._unsent: list[Any] = []
        self._sent_at = time.monotonic()
        self._repeats: set[tuple[str, int, float]] = set()  # what it has of the steps undone

    def scalar(self, name: str, value: Any, step: int) -> None:
        """Record a number. Values are sent every few seconds, and by `flush` and `close`.

        Args:
            name: The curve's name.
            value: A number, or a tensor of one element.
            step: The step that it belongs to.
        """
        key, number, step = _key(name), scalar_of(name, value), integer("step", step)
        with self._sending():
            if (key, step, number) not in self._repeats:
                now = int(time.time() * 1000)
                self._unsent.append(self._library.entities.Metric(key, number, now, step))
            if time.monotonic() - self._sent_at >= _PERIOD_SECONDS:
                self._send()

    def image(self, name: str, image: Any, step: int) -> None:
        """Record a picture.

        Args:
            name: The name to show it under.
            image: A tensor or an array, as `EventWriter.image` takes it.
            step: The step that it belongs to.
        """
        pixels = pixels_of(name, image)
        with self._sending():
            self._client.log_image(self.run_id, pixels, key=_key(name), step=step, synchronous=True)

    def rewind(self, step: int) -> None:
        """Training starts again.

        Args:
            step: The first step that may be repeated.
        """
        with self._sending():
            self._unsent = [metric for metric in self._unsent if metric.step < step]
            self._send()
            self._repeats = {
                (key, metric.step, metric.value)
                for key in self._client.get_run(self.run_id).data.metrics
                for metric in self._client.get_metric_history(self.run_id, key)
                if metric.step >= step - 1  # the hooks of the step before may be called again
            }

    def flush(self) -> None:
        """Send the values so far."""
        if self._unsent:
            with self._sending():
                self._send()

    def _send(self) -> None:
        try:
            while batch := self._unsent[:_MOST_AT_ONCE]:
                self._client.log_batch(self.run_id, metrics=batch, synchronous=True)
                del self._unsent[: len(batch)]
        except BaseException:
            # Each attempt holds training up for as long as MLflow's client repeats it.
            self._sent_at = float("inf")
            raise
        self._sent_at = time.monotonic()

    def _begin(self, run_id: str | None, default_name: str | None) -> str:
        self._client = client = self._library.MlflowClient(self._uri)
        try:
            if run_id is not None:
                client.update_run(run_id, status="RUNNING")
                return run_id
            name = self._name or default_name
            run = client.create_run(self._experiment_id(), tags=self._tags, run_name=name)
            for key, value in self._params.items():
                client.log_param(run.info.run_id, _key(key), value)
        except self._errors() as error:
            advice = " To begin another, remove mlflow-run.json from the run's folder." * bool(
                run_id
            )
            reason = fs.redacted(str(error)).rstrip(".")
            raise StepwellError(
                f"MLflow could not open the tracked run: {reason}.{advice}"
            ) from None
        return str(run.info.run_id)

    def _experiment_id(self) -> str:
        name = self._experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME", "Default")
        found = self._client.get_experiment_by_name(name)
        return str(found.experiment_id if found else self._client.create_experiment(name))

    def _end(self, *, is_cut_short: bool) -> None:
        self._send()
        self._client.set_terminated(self.run_id, "KILLED" if is_cut_short else "FINISHED")

    def _errors(self) -> type[Exception]:
        kind: type[Exception] = self._library.MlflowException
        return kind


def _key(name: str) -> str:
    return _NOT_ALLOWED.sub("_", name)
