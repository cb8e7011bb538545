"""The exceptions that stepwell raises, beside ValueError and TypeError for bad arguments."""

__all__ = [
    "CancelledError",
    "CheckpointError",
    "ClusterError",
    "DataError",
    "GraphError",
    "NonFiniteError",
    "OutOfRangeError",
    "RecoverableError",
    "SettingsError",
    "StepwellError",
]


class StepwellError(RuntimeError):
    """Something could not be done; the message gives the cause and, where known, the fix."""


class CheckpointError(StepwellError):
    """A checkpoint is missing, damaged, in use, or does not fit what it is loaded into."""


class ClusterError(StepwellError):
    """Another process of the cluster is missing, or out of step with this one."""


class DataError(StepwellError):
    """A file of records is damaged, or does not hold what it should."""


class GraphError(StepwellError):
    """A TensorFlow graph is malformed, or holds something that cannot be run or recovered."""


class NonFiniteError(StepwellError):
    """Training met a NaN or an infinity, and did not get past it."""


class RecoverableError(StepwellError):
    """Raise this inside `Session.run` to have the last checkpoint restored and the call retried."""


class OutOfRangeError(StepwellError):
    """The input has ended: a queue is closed and empty, or the last epoch is over."""


class CancelledError(StepwellError):
    """An element was offered to a queue that is closed."""


class SettingsError(StepwellError):
    """A job's settings have mistakes.

    Args:
        *problems: A line for each mistake. They are kept as `problems`.
        advice: What to do about them, which ends the message.
    """

    def __init__(self, *problems: str, advice: str = "") -> None:
        super().__init__(*problems)
        self.problems, self._advice = problems, advice

    def __str__(self) -> str:
        heading = [f"{len(self.problems)} mistakes in the settings:"] * (len(self.problems) > 1)
        return "\n".join(filter(None, ["\n  ".join([*heading, *self.problems]), self._advice]))
