"""Needs torch's C interface and OpenMP runtime, and the layout of its tensor objects."""

import ctypes

import torch

from stepwell._compat import tensor_memory


def word(address):
    return ctypes.c_size_t.from_address(address).value


def test_the_c_functions_can_be_reached():
    assert tensor_memory.c_function("aoti_torch_get_data_ptr")
    assert tensor_memory.c_function("GOMP_parallel")


def test_the_offsets_hold_for_another_tensor():
    offsets, tensor = tensor_memory.tensor_offsets(), torch.nn.Parameter(torch.ones(3, 2))
    in_cpp = word(id(tensor) + offsets["handle_offset"])
    assert in_cpp == tensor._cdata
    assert word(in_cpp + 8 * offsets["storage_word"]) == tensor.untyped_storage()._cdata
    layout = [word(in_cpp + 8 * (offsets["rank_word"] + n)) for n in (0, 1, 2, 6, 7)]
    assert layout == [tensor.dim(), *tensor.shape, *tensor.stride()]
    assert word(tensor.untyped_storage()._cdata + 8 * offsets["bytes_word"]) == tensor.nbytes
    negated = tensor._neg_view()
    assert word(negated._cdata + 8 * offsets["keys_word"]) != word(
        in_cpp + 8 * offsets["keys_word"]
    )
