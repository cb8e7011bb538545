"""Checkpoints: checksummed, atomic, and without pickle. Reading one never changes its folder.

Siblings write a run through `_store`, whose parts are in `_parts`, and read one checkpoint through
`_reader`. `_run` has the names in a run's folder, `_modules` and `_shards` put saved state into
models, and `_tensorflow` is a library of its own for TensorFlow's files.
"""

from stepwell.checkpoint._adoption.adoption import Adoption, adopt
from stepwell.checkpoint._finding import best_checkpoint, checkpoints_iterator, latest_checkpoint
from stepwell.checkpoint._reading import Checkpoint, list_variables, load_checkpoint, load_variable
from stepwell.checkpoint._warm_start import WarmStart

__all__ = [
    "Adoption",
    "Checkpoint",
    "WarmStart",
    "adopt",
    "best_checkpoint",
    "checkpoints_iterator",
    "latest_checkpoint",
    "list_variables",
    "load_checkpoint",
    "load_variable",
]
