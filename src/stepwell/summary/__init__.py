"""TensorBoard's event files, and writers that send the same values elsewhere."""

from stepwell.summary._event_writer import EventWriter
from stepwell.summary._mlflow import MLflowWriter
from stepwell.summary._reading import Scalar, read_scalars, summary_iterator
from stepwell.summary._wandb import WandbWriter
from stepwell.summary._writer import Writer

__all__ = [
    "EventWriter",
    "MLflowWriter",
    "Scalar",
    "WandbWriter",
    "Writer",
    "read_scalars",
    "summary_iterator",
]
