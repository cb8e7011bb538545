"""Records what TensorFlow's ops return, and their gradients, for the calls in `op_cases`.

Name the families to record, as in `python -m tests.oracle.record_ops shapes`; the default is all.
Run it with TensorFlow 1.15.5, and again with TensorFlow 2 for the cases that ask for that.
"""

import base64
import gzip
import importlib
import json
import pkgutil
import sys

import numpy as np
import tensorflow.compat.v1 as tf
from tensorflow.python.framework import op_def_library, op_def_registry, test_util

from tests.oracle import ANSWERS, op_cases

RELEASE = int(tf.__version__[0])
if RELEASE == 1:
    importlib.import_module("tensorflow.contrib.layers")  # which registers its ops
AS_WRITTEN = tf.ConfigProto()
AS_WRITTEN.graph_options.optimizer_options.opt_level = tf.OptimizerOptions.L0
AS_WRITTEN.graph_options.rewrite_options.disable_meta_optimizer = True


def text(data):
    return base64.b64encode(data).decode()


def packed(array):
    array = np.asarray(array, object if isinstance(array, bytes) else None)
    if array.dtype.kind in "OS":
        return ["string", array.shape, [text(each) for each in array.flat]]
    return [array.dtype.name, array.shape, text(array.tobytes())]


def as_array(value):
    array = np.asarray(value)
    if isinstance(value, (np.ndarray, np.generic)):
        return array
    return array.astype({"f": np.float32, "i": np.int32}.get(array.dtype.kind, array.dtype))


def build(case):
    """The operation, and its inputs' values in the order of its NodeDef."""
    arrays = []

    def tensor(value):
        if isinstance(value, op_cases.Several):
            return [tensor(each) for each in value]
        if isinstance(value, op_cases.Quantized):
            arrays.append(value.levels)
            return tf.bitcast(value.levels, value.dtype)
        arrays.append(as_array(value))
        constant = tf.constant(arrays[-1], tf.string if arrays[-1].dtype.hasobject else None)
        # Without a shape, it is the kernel that refuses, and there is a node to record.
        hidden = case.options.get("fails")
        return tf.placeholder_with_default(constant, None) if hidden else constant

    if RELEASE == 1:
        definition = op_def_registry.get_registered_ops()[case.op]
        library = op_def_library.OpDefLibrary()
        library.add_op(definition)
    else:
        definition, library = op_def_registry.get(case.op), op_def_library
    assert len(definition.input_arg) == len(case.inputs), "wrong number of inputs"
    inputs = {arg.name: tensor(value) for arg, value in zip(definition.input_arg, case.inputs)}
    inferred = {arg.type_attr or arg.type_list_attr for arg in definition.input_arg}
    optional = [each for each in definition.attr if each.HasField("default_value")]
    defaults = {each.name: None for each in optional if each.name not in inferred}
    library.apply_op(case.op, name="op", **inputs, **{**defaults, **case.attributes})
    return tf.get_default_graph().get_operation_by_name("op"), arrays


def is_continuous(tensor):
    return tensor.dtype.is_floating or tensor.dtype.is_complex


def gradients(operation, outputs, wanted, session):
    """The seed for each port, and the gradient for each input. None is TensorFlow's own answer."""
    sources = {
        position: tensor
        for position, tensor in enumerate(operation.inputs)
        if is_continuous(tensor) and (wanted is True or position in (wanted or ()))
    }
    random = np.random.RandomState(1)
    seeds = {
        port: np.asarray(random.uniform(0.5, 1.5, value.shape), value.dtype)
        for port, value in outputs.items()
        if is_continuous(operation.outputs[port])
    }
    if not sources or not seeds:
        return {}
    targets = [operation.outputs[port] for port in seeds]
    try:
        found = tf.gradients(targets, list(sources.values()), [*map(tf.constant, seeds.values())])
    except LookupError:  # TensorFlow has no gradient for this op
        return {}
    dense = [None if each is None else session.run(tf.convert_to_tensor(each)) for each in found]
    return dict(
        seeds={port: packed(seed) for port, seed in seeds.items()},
        gradients={i: None if each is None else packed(each) for i, each in zip(sources, dense)},
    )


def record(case):
    options = case.options
    if "producer" in options:
        test_util.set_producer_version(tf.get_default_graph(), options["producer"])
    operation, arrays = build(case)
    node = operation.node_def
    answer = dict(
        op=case.op,
        node=text(node.SerializeToString(deterministic=True)),
        defaults=[
            each.name
            for each in operation.op_def.attr
            if each.HasField("default_value") and each.default_value == node.attr[each.name]
        ],
        names=[each.name for each in operation.op_def.output_arg],
        inputs=[packed(array) for array in arrays],
        **{name: options[name] for name in ("values", "tolerance") if name in options},
    )
    with tf.Session(config=AS_WRITTEN) as session:
        try:
            values = session.run(operation.outputs)
        except tf.errors.OpError as error:
            if not options.get("fails") or "No OpKernel" in error.message:
                raise
            return dict(answer, error=error.message.split("\n")[0])
        assert not options.get("fails"), f"TensorFlow answers {values}"
        outputs = {
            port: np.asarray(values[port], object if isinstance(values[port], bytes) else None)
            for port in options.get("ports", range(len(values)))
        }
        if options.get("values", True):
            answer.update(gradients(operation, outputs, options.get("gradients", True), session))
        else:
            outputs = {port: np.zeros_like(value) for port, value in outputs.items()}
    return dict(answer, outputs={port: packed(value) for port, value in outputs.items()})


def record_family(family):
    """Returns the number of cases that could not be recorded."""
    op_cases.generator.seed(0)
    cases = list(importlib.import_module(f"{op_cases.__name__}.{family}").cases())
    cases, answers = [case for case in cases if case.options.get("release", 1) == RELEASE], []
    if not cases:
        return 0
    for case in cases:
        with tf.Graph().as_default():
            try:
                answers.append(record(case))
            except Exception as error:
                reason = str(error).split("\n")[0]
                print(f"NOT RECORDED: {' '.join(str(case).split())[:300]}\n    {reason}")
    name = family if RELEASE == 1 else f"{family}_{RELEASE}"
    with gzip.GzipFile(ANSWERS / "ops" / f"{name}.json.gz", "wb", mtime=0) as file:
        file.write(json.dumps(answers).encode())
    print(f"{family}: {len(answers)} cases")
    return len(cases) - len(answers)


if __name__ == "__main__":
    tf.logging.set_verbosity(tf.logging.ERROR)
    families = sys.argv[1:] or [each.name for each in pkgutil.iter_modules(op_cases.__path__)]
    sys.exit(sum(map(record_family, families)) > 0)
