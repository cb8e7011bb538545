"""TensorFlow 1's `tf.train`, name for name, acting at once on torch tensors.

No other package imports it.
"""

from stepwell.data._coordinator import Coordinator, LooperThread
from stepwell.dialects.hparams import HParams
from stepwell.distributed import ClusterSpec, Server
from stepwell.formats.protos.cluster import ClusterDef, JobDef, ServerDef
from stepwell.formats.protos.example import (
    BytesList,
    Example,
    Feature,
    FeatureList,
    FeatureLists,
    Features,
    FloatList,
    Int64List,
    SequenceExample,
)
from stepwell.optim import ExponentialMovingAverage
from stepwell.summary import summary_iterator
from stepwell.v1 import _old_paths, queue_runner, summary
from stepwell.v1._default_graph import reset_default_graph
from stepwell.v1._global_step import (
    assert_global_step,
    create_global_step,
    get_global_step,
    get_or_create_global_step,
    global_step,
)
from stepwell.v1._optimizers.adam_opt import AdamOpt
from stepwell.v1._optimizers.adapters import (
    AdadeltaOptimizer,
    AdagradDAOptimizer,
    AdagradOptimizer,
    AdamOptimizer,
    FtrlOptimizer,
    GradientDescentOptimizer,
    LARSOptimizer,
    MomentumOptimizer,
    ProximalAdagradOptimizer,
    ProximalGradientDescentOptimizer,
    RMSPropOptimizer,
)
from stepwell.v1._optimizers.base import Optimizer
from stepwell.v1._optimizers.decay import (
    cosine_decay,
    cosine_decay_restarts,
    exponential_decay,
    get_learning_rate_decay_fn,
    inverse_time_decay,
    linear_cosine_decay,
    natural_exp_decay,
    noisy_linear_cosine_decay,
    piecewise_constant,
    piecewise_constant_decay,
    polynomial_decay,
)
from stepwell.v1._optimizers.gradients import (
    AggregationMethod,
    clip_by_average_norm,
    clip_by_global_norm,
    clip_by_norm,
    clip_by_value,
    global_norm,
    gradients,
    hessians,
    stop_gradient,
)
from stepwell.v1._optimizers.sync_replicas import SyncReplicasOptimizer
from stepwell.v1._optimizers.train_op import create_train_op
from stepwell.v1._quantizing import do_quantize_training_on_graphdef
from stepwell.v1._queues.batch_functions import (
    batch,
    batch_join,
    maybe_batch,
    maybe_batch_join,
    maybe_shuffle_batch,
    maybe_shuffle_batch_join,
    shuffle_batch,
    shuffle_batch_join,
)
from stepwell.v1._queues.classes import (
    FIFOQueue,
    PaddingFIFOQueue,
    RandomShuffleQueue,
    open_batches,
)
from stepwell.v1._queues.op_functions import op, placeholder, run
from stepwell.v1._queues.producer_functions import (
    input_producer,
    limit_epochs,
    match_filenames_once,
    range_input_producer,
    slice_input_producer,
    string_input_producer,
)
from stepwell.v1._saving.checkpoint import Checkpoint
from stepwell.v1._saving.checkpoint_manager import CheckpointManager
from stepwell.v1._saving.checkpoint_reader import (
    NewCheckpointReader,
    list_variables,
    load_checkpoint,
    load_variable,
)
from stepwell.v1._saving.checkpoint_state import (
    SaverDef,
    checkpoint_exists,
    checkpoints_iterator,
    generate_checkpoint_state_proto,
    get_checkpoint_mtimes,
    get_checkpoint_state,
    latest_checkpoint,
    remove_checkpoint,
    update_checkpoint_state,
)
from stepwell.v1._saving.graph_export import export_meta_graph, write_graph
from stepwell.v1._saving.graph_import import import_meta_graph
from stepwell.v1._saving.saver import Saver
from stepwell.v1._saving.warm_start import VocabInfo, init_from_checkpoint, warm_start
from stepwell.v1._sdca import sdca_fprint, sdca_optimizer, sdca_shrink_l1
from stepwell.v1._sessions.basic_train_loop import basic_train_loop
from stepwell.v1._sessions.device_setter import replica_device_setter
from stepwell.v1._sessions.hooks._timer import SecondOrStepTimer
from stepwell.v1._sessions.hooks.callbacks import FeedFnHook, FinalOpsHook
from stepwell.v1._sessions.hooks.checkpointing import CheckpointSaverHook, CheckpointSaverListener
from stepwell.v1._sessions.hooks.logging import LoggingTensorHook
from stepwell.v1._sessions.hooks.profiler import ProfilerHook
from stepwell.v1._sessions.hooks.stopping import (
    NanLossDuringTrainingError,
    NanTensorHook,
    StopAtStepHook,
)
from stepwell.v1._sessions.hooks.summaries import StepCounterHook, SummarySaverHook
from stepwell.v1._sessions.hooks.waiting import GlobalStepWaiterHook
from stepwell.v1._sessions.monitored_session import (
    MonitoredSession,
    MonitoredTrainingSession,
    SingularMonitoredSession,
)
from stepwell.v1._sessions.run_hook import (
    SessionRunArgs,
    SessionRunContext,
    SessionRunHook,
    SessionRunValues,
)
from stepwell.v1._sessions.scaffold import Scaffold
from stepwell.v1._sessions.session_manager import (
    ChiefSessionCreator,
    SessionCreator,
    SessionManager,
    WorkerSessionCreator,
)
from stepwell.v1._sessions.supervisor import Supervisor
from stepwell.v1.queue_runner import QueueRunner, add_queue_runner, start_queue_runners

__all__ = [
    "AdadeltaOptimizer",
    "AdagradDAOptimizer",
    "AdagradOptimizer",
    "AdamOpt",
    "AdamOptimizer",
    "AggregationMethod",
    "BytesList",
    "Checkpoint",
    "CheckpointManager",
    "CheckpointSaverHook",
    "CheckpointSaverListener",
    "ChiefSessionCreator",
    "ClusterDef",
    "ClusterSpec",
    "Coordinator",
    "Example",
    "ExponentialMovingAverage",
    "FIFOQueue",
    "Feature",
    "FeatureList",
    "FeatureLists",
    "Features",
    "FeedFnHook",
    "FinalOpsHook",
    "FloatList",
    "FtrlOptimizer",
    "GlobalStepWaiterHook",
    "GradientDescentOptimizer",
    "HParams",
    "Int64List",
    "JobDef",
    "LARSOptimizer",
    "LoggingTensorHook",
    "LooperThread",
    "MomentumOptimizer",
    "MonitoredSession",
    "MonitoredTrainingSession",
    "NanLossDuringTrainingError",
    "NanTensorHook",
    "NewCheckpointReader",
    "Optimizer",
    "PaddingFIFOQueue",
    "ProfilerHook",
    "ProximalAdagradOptimizer",
    "ProximalGradientDescentOptimizer",
    "QueueRunner",
    "RMSPropOptimizer",
    "RandomShuffleQueue",
    "Saver",
    "SaverDef",
    "Scaffold",
    "SecondOrStepTimer",
    "SequenceExample",
    "Server",
    "ServerDef",
    "SessionCreator",
    "SessionManager",
    "SessionRunArgs",
    "SessionRunContext",
    "SessionRunHook",
    "SessionRunValues",
    "SingularMonitoredSession",
    "StepCounterHook",
    "StopAtStepHook",
    "SummarySaverHook",
    "Supervisor",
    "SyncReplicasOptimizer",
    "VocabInfo",
    "WorkerSessionCreator",
    "add_queue_runner",
    "assert_global_step",
    "basic_train_loop",
    "batch",
    "batch_join",
    "checkpoint_exists",
    "checkpoints_iterator",
    "clip_by_average_norm",
    "clip_by_global_norm",
    "clip_by_norm",
    "clip_by_value",
    "cosine_decay",
    "cosine_decay_restarts",
    "create_global_step",
    "create_train_op",
    "do_quantize_training_on_graphdef",
    "exponential_decay",
    "export_meta_graph",
    "generate_checkpoint_state_proto",
    "get_checkpoint_mtimes",
    "get_checkpoint_state",
    "get_global_step",
    "get_learning_rate_decay_fn",
    "get_or_create_global_step",
    "global_norm",
    "global_step",
    "gradients",
    "hessians",
    "import_meta_graph",
    "init_from_checkpoint",
    "input_producer",
    "inverse_time_decay",
    "latest_checkpoint",
    "limit_epochs",
    "linear_cosine_decay",
    "list_variables",
    "load_checkpoint",
    "load_variable",
    "match_filenames_once",
    "maybe_batch",
    "maybe_batch_join",
    "maybe_shuffle_batch",
    "maybe_shuffle_batch_join",
    "natural_exp_decay",
    "noisy_linear_cosine_decay",
    "op",
    "open_batches",
    "piecewise_constant",
    "piecewise_constant_decay",
    "placeholder",
    "polynomial_decay",
    "queue_runner",
    "range_input_producer",
    "remove_checkpoint",
    "replica_device_setter",
    "reset_default_graph",
    "run",
    "sdca_fprint",
    "sdca_optimizer",
    "sdca_shrink_l1",
    "shuffle_batch",
    "shuffle_batch_join",
    "slice_input_producer",
    "start_queue_runners",
    "stop_gradient",
    "string_input_producer",
    "summary",
    "summary_iterator",
    "update_checkpoint_state",
    "warm_start",
    "write_graph",
]

_old_paths.keep_importable()
