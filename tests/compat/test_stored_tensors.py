import pytest
import torch

from stepwell._compat import stored_tensors


def test_a_storage_is_known_by_its_cdata_even_if_empty():
    first, second = torch.empty(0), torch.empty(0)
    identity = stored_tensors.storage_identity
    assert identity(first) == identity(first.view(0, 2)) != identity(second)


@pytest.mark.filterwarnings("ignore:.*quantiz.*deprecated")
def test_make_quantized_tensor_keeps_the_integers():
    values = torch.tensor([[1, 2], [3, 4]], dtype=torch.int8)
    assert stored_tensors.quantized_per_tensor(values, 0.5, 1).dequantize()[1].tolist() == [1, 1.5]
    scales, zeros = torch.tensor([1.0, 2.0]).double(), torch.tensor([0, 1])
    by_row = stored_tensors.quantized_per_channel(values, scales, zeros, 0)
    assert by_row.dequantize().tolist() == [[1, 2], [4, 6]]
