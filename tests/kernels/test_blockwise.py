"""The 8-bit encoding and the split weights, and that every back end has the same bits."""

import contextlib
import math

import pytest
import torch
from torch.testing import assert_close

import stepwell as sw
from stepwell.kernels import blockwise
from stepwell.optim._interface import backends_of
from tests.helpers import assert_same_bits, reference_backend
from tests.kernels.test_batched import batched_backend
from tests.optim.cases import everything, train
from tests.optim.lean import (
    BOTH,
    EIGHT,
    by_rows_and_matrices,
    numbers,
    relative_error,
    small_ones_too,
    tensors,
)
from tests.optim.test_custom_rules import with_rule


def coded(x, key=None):
    codes = torch.empty_like(x, dtype=torch.uint8)
    scales = blockwise.empty_scales(codes)
    blockwise.encode(x, codes, scales, key)
    return codes, scales


def rounded(x, key=None):
    return blockwise.decode(*coded(x, key))


def test_the_codes_mean_what_the_docs_say():
    codes, scales = coded(torch.tensor([[0, 1, 1.5, 2**-20, math.inf, math.nan, 0, 0]]))
    assert scales.item() == 2**-23 * (1 + 8 / 128)  # not finite; 3 digits, so 24 octaves
    assert codes.tolist() == [[0, 245, 249, 85, 254, 255, 0, 0]]
    codes, scales = coded(torch.tensor([[-1, 1.0625, 2**-7, 0]]))
    assert scales.item() == 2**-5 * (1 + 5 / 128)  # signed, 4 digits
    assert codes.tolist() == [[128 + 109, 110, 27, 0]]


def test_a_block_has_the_digits_that_its_range_allows():
    (normal,) = tensors((50, 200))
    assert relative_error(rounded(normal), normal) < 0.018
    assert_close(rounded(close := 1 + normal.abs().clamp_max(2)), close, rtol=0.012, atol=0)
    wide = 10 ** (-6 * torch.linspace(0, 1, 64))
    assert_close(rounded(wide), wide, rtol=0.065, atol=0)


def test_a_small_positive_number_never_vanishes():
    wide = 10 ** torch.linspace(30, -37, 64)
    for key in range(20):
        ratio = rounded(wide, key) / wide
        assert ratio.min() > 0.5
        assert ratio[wide > 1e6].max() < 2


def test_rounding_at_random_has_no_bias_and_keeps_what_is_on_a_level():
    row = torch.tensor([1.0, -0.999, 0.3, -1e-3, 1e-5, 1.001e-7, 0, 2**-9]).repeat(8)
    for each in (row, row.abs(), row.abs() + 1):
        found = rounded(many := each.expand(4000, -1).contiguous(), key=7)
        assert_close(found.view(-1, 8).mean(0), each[:8], rtol=0.006, atol=0)
        assert_close(found[:, 0].mean(), many[0, 0], rtol=5e-4, atol=0)
        assert_same_bits(rounded(once := rounded(each), key=9), once)


def test_what_is_not_finite_stays_in_its_place():
    for clean in (tensors(64)[0], tensors(64)[0].abs()):
        clean[:3] = 0
        spoilt = clean.clone()
        spoilt[:2] = torch.tensor([math.nan, math.inf])
        spoilt.view(torch.int32)[2] = -1  # a NaN that adding to its bits would turn into zero
        found = rounded(spoilt, key=3)
        assert_same_bits(found[:3], spoilt[:3])
        assert_same_bits(found[3:], rounded(clean, key=3)[3:])


def test_codes_can_be_read_in_any_layout():
    kernel, matrix = tensors((4, 70, 3, 2), (100, 9))
    for each in (kernel, kernel.to(memory_format=torch.channels_last), matrix.t()):
        codes, scales = coded(each)
        found = blockwise.decode(codes.contiguous(), scales.contiguous())
        assert_same_bits(found, blockwise.decode(codes, scales))
        assert relative_error(found, each) < 0.02


def interpreter():
    from tests.kernels.interpreter import interpreted

    return interpreted()


BACKENDS = {"cpu": contextlib.nullcontext, "batched": batched_backend, "triton": interpreter}


def on_both(backend, run):
    with small_ones_too():
        with BACKENDS[backend]():
            found = run()
            assert backend in backends_of(found)
        with reference_backend():
            return found, run()


def keeps(w, g, s, h):
    """With exact arithmetic, which every back end does alike."""
    s.signed, s.size = s.signed * 0.5 + g, abs(g)
    return w - g * 2**-12


@pytest.mark.parametrize("bits", [24, 32])
@pytest.mark.parametrize("backend", BACKENDS)
def test_every_back_end_has_the_references_bits(backend, bits):
    def run():
        shapes = [(9, 64), (3, 100), (2, 9, 1, 2), (20, 70)] if bits == 24 else [(130,)]
        shapes += [(33_001,), (431, 77)] if backend == "cpu" else []  # in several chunks
        params = tensors(*shapes, dtype=torch.bfloat16)
        if bits == 24:
            params[2] = params[2].to(memory_format=torch.channels_last)
        optimizer = with_rule(keeps, params)
        optimizer = type(optimizer)(params, {"lr": 1}, **EIGHT, master_bits=bits)
        generator = torch.Generator().manual_seed(2)
        for _ in range(2):
            for param in params:
                sizes = 10 ** (-8 * torch.rand(param.shape, generator=generator) ** 8)
                param.grad = torch.empty_like(param).normal_(generator=generator).mul_(sizes)
            awkward = [math.nan, math.inf, -math.inf, -0.0, 1e-39, 3e38, -1e-30]
            params[0].grad.view(-1)[:7] = torch.tensor(awkward)
            if bits == 24:
                params[3].grad = (params[3].grad * (torch.arange(20)[:, None] % 3)).to_sparse(1)
            optimizer.step()
        return optimizer

    assert_same_bits(*map(everything, on_both(backend, run)))


@pytest.mark.parametrize("backend", ["cpu", "triton"])
def test_passes_over_rows_columns_and_matrices_read_codes(backend):
    def run():
        shapes = [(3, 70), (2, 2, 64), *[(3, 300)] * (backend == "cpu")]
        optimizer = with_rule(by_rows_and_matrices, params := tensors(*shapes))
        return train(type(optimizer)(params, {"lr": 0.1}, **EIGHT), 2)

    found, expected = on_both(backend, run)
    assert "momentum:codes" in next(iter(found.state.values()))
    assert_close(everything(found), everything(expected))


@pytest.mark.parametrize("backend", BACKENDS)
def test_norms_and_averages_see_codes_and_low_bits(backend):
    def run():
        params = tensors((2, 70), dtype=torch.bfloat16)
        optimizer = train(sw.optim.LAMB(params, 0.1, ema_decay=0.5, **BOTH), 2)
        params[0].grad = None
        optimizer.step()
        return optimizer

    found, expected = on_both(backend, run)
    assert_close(numbers(found), numbers(expected), rtol=0.13, atol=0.005)
    averages = [each.state_dict()["stepwell"]["averages"] for each in (found, expected)]
    assert_close(*averages, rtol=1e-4, atol=1e-4)
