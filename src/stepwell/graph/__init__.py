"""TensorFlow 1's graphs as torch modules, so that an old run can go on training.

Other packages reach a run's insides through `_run.imported_graph`. They also use `_files` to find
and read graphs, `_inputs` for tensors by name, `_training.recover` for optimizers, and `_writing`,
`_trimming`, `_from_torch` and `_resaving` for tf.train's graph files.
"""

from stepwell.graph._ops.table import register_op
from stepwell.graph._quantizing import quantize
from stepwell.graph._run import Run, import_run

__all__ = ["Run", "import_run", "quantize", "register_op"]
