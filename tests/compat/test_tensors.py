"""Needs torch's foreach operations, its flattening, and its marks of tensors without memory."""

import torch

from stepwell._compat import tensors
from stepwell._compat.tensors import write_count


def test_foreach_operations():
    given = [torch.ones(2), torch.zeros(1)]
    tensors.foreach("add_")(given, 2)
    assert [each.tolist() for each in given] == [[3, 3], [2]]


def test_flattening_and_back():
    given = [torch.arange(4.0).view(2, 2), torch.ones(1)]
    flat = tensors.flatten(given)
    assert flat.tolist() == [0, 1, 2, 3, 1]
    assert all(map(torch.equal, tensors.unflatten(flat, given), given))


def test_tensors_without_memory_of_their_own():
    seen = []
    torch.vmap(lambda x: seen.append(tensors.is_symbolic(x)) or x)(torch.ones(2))
    assert seen == [True]
    assert tensors.is_symbolic(torch._efficientzerotensor(2))
    assert not tensors.is_symbolic(torch.ones(2))


def test_writes_in_place_are_counted():
    before = write_count(tensor := torch.zeros(2))
    assert write_count(tensor.zero_()) == before + 1


def test_bfloat16_products_need_the_instructions(monkeypatch):
    assert isinstance(torch.ops.mkldnn._is_mkldnn_bf16_supported(), bool)
    assert torch.cpu.get_capabilities().keys() & {"avx512_bf16", "bf16"}
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_f": True})
    assert not tensors.cpu_multiplies_bfloat16()
