"""The paths that pickles of earlier releases give for the modules of `v1`."""

import functools
import importlib

from stepwell._moved import alias_modules

# `_name` became `package.name`.
_INTO_PACKAGE = {
    "_optimizers": "adam_opt adam_powers decay gradients sync_replicas train_op",
    "_saving": """checkpoint checkpoint_manager checkpoint_reader checkpoint_state graph_export
        graph_import object_graph object_restore saveables saver warm_start""",
    "_sessions": """basic_train_loop connection device_setter monitored_session raw_session
        run_hook scaffold session_manager supervisor""",
}
_HOOKS = "_timer callbacks checkpointing logging profiler stopping summaries waiting"
_RENAMED = {
    "_batches": "_queues.batch_functions",
    "_hooks": "_sessions.hooks",
    "_ops": "_queues.op_functions",
    "_optimizer": "_optimizers.base",
    "_producers": "_queues.producer_functions",
}
# A package took the module's name.
_REPLACED = {"_optimizers": "_optimizers.adapters", "_queues": "_queues.classes"}


def keep_importable() -> None:
    moved = {f"_{n}": f"{into}.{n}" for into, names in _INTO_PACKAGE.items() for n in names.split()}
    moved |= {f"_hooks.{name}": f"_sessions.hooks.{name}" for name in _HOOKS.split()}
    alias_modules(__package__, moved | _RENAMED)
    for old, new in _REPLACED.items():
        package, module = (importlib.import_module(f"{__package__}.{n}") for n in (old, new))
        vars(package)["__getattr__"] = functools.partial(getattr, module)
