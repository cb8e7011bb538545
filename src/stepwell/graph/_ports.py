"""Numbers an op's outputs, which a function's body refers to by name.

A file describes the ops of its graph, but not always those that only its functions use.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from stepwell.graph._ops.table import table

_SAMPLED = "sampled_candidates true_expected_count sampled_expected_count"
_SPARSE = "output_indices output_values output_shape"
_PARSED = "sparse_indices*sparse_types sparse_values*sparse_types sparse_shapes*sparse_types"
# The ops with several outputs. After a star is the attribute that gives a list's length.
_SEVERAL = {
    "AllCandidateSampler FixedUnigramCandidateSampler": _SAMPLED,
    "LogUniformCandidateSampler UniformCandidateSampler": _SAMPLED,
    "BlockLSTM LSTMBlockCell": "i cs f o ci co h",
    "BroadcastGradientArgs": "r0 r1",
    "CTCLoss": "loss gradient",
    "CombinedNonMaxSuppression": "nmsed_boxes nmsed_scores nmsed_classes valid_detections",
    "ComputeAccidentalHits": "indices ids weights",
    "DenseToDenseSetOperation": "result_indices result_values result_shape",
    "DeserializeSparse": "sparse_indices sparse_values sparse_shape",
    "FusedBatchNorm FusedBatchNormV2 FusedBatchNormV3": (
        "y batch_mean batch_variance reserve_space_1 reserve_space_2 reserve_space_3"
    ),
    "GRUBlockCell": "r u c h",
    "ListDiff": "out idx",
    "LogMatrixDeterminant": "sign log_abs_determinant",
    "MaxPoolWithArgmax": "output argmax",
    "Merge RefMerge": "output value_index",
    "NonMaxSuppressionV4": "selected_indices valid_outputs",
    "NonMaxSuppressionV5": "selected_indices selected_scores valid_outputs",
    "ParseExample ParseExampleV2 ParseSingleExample": (
        f"{_PARSED} dense_values*Tdense ragged_values*ragged_value_types ragged_row_splits"
    ),
    "Qr": "q r",
    "RaggedGather": "output_nested_splits*OUTPUT_RAGGED_RANK output_dense_values",
    "RaggedRange": "rt_nested_splits rt_dense_values",
    "RaggedTensorToSparse": "sparse_indices sparse_values sparse_dense_shape",
    "SelfAdjointEigV2": "e v",
    "SoftmaxCrossEntropyWithLogits SparseSoftmaxCrossEntropyWithLogits": "loss backprop",
    "SparseAdd": "sum_indices sum_values sum_shape",
    "SparseConcat SparseReorder SparseSlice": _SPARSE,
    "SparseCross SparseCrossV2 SparseFeatureCross SparseFeatureCrossV2": _SPARSE,
    "SparseFillEmptyRows": "output_indices output_values empty_row_indicator reverse_index_map",
    "SparseReshape": "output_indices output_shape",
    "StatelessRandomGetKeyCounter StatelessRandomGetKeyCounterAlg": "key counter alg",
    "StringNGrams": "ngrams ngrams_splits",
    "StringSplit StringSplitV2": "indices values shape",
    "Svd": "s u v",
    "Switch RefSwitch": "output_false output_true",
    "TensorArrayConcatV2 TensorArrayConcatV3": "value lengths",
    "TensorArrayV3": "handle flow",
    "TensorListConcatV2": "tensor lengths",
    "TopK TopKV2": "values indices",
    "UnicodeDecode": "row_splits char_values",
    "Unique UniqueWithCounts": "y idx count",
}
_OUTPUTS = {op: names.split() for ops, names in _SEVERAL.items() for op in ops.split()}
# What other ops call their first output.
_FIRST = {"handle", "optional", "out", "output", "outputs", "resource", "serialized_sparse"}
_FIRST |= {"table_handle", "tensor", "tensors", "value", "values", "y", "z"}

ONLY_PORT = 10**8  # of an unknown op, which can be run only if it turns out to have no other


def first_port(node: Any, output: str, described: Mapping[str, Any]) -> int | None:
    """Where an output of this NodeDef starts, if that is known. `described` holds OpDefs."""
    if node.op in described:
        outputs = [
            f"{each.name}*{each.number_attr or each.type_list_attr}"
            for each in described[node.op].output_arg
        ]
    elif (outputs := _OUTPUTS.get(node.op, [])) == []:
        is_ours = node.op in table() and not table()[node.op].is_users
        return 0 if is_ours or output in _FIRST else ONLY_PORT
    port = 0
    for name, _, length in (each.partition("*") for each in outputs):
        if name == output:
            return port
        if not length:
            port += 1
        elif length in node.attr:
            port += max(node.attr[length].i, len(node.attr[length].list.type))
    return None
