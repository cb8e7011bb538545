"""The random bits and the rounding itself, through a rule that stores its gradient."""

import contextlib
import itertools
import math

import pytest
import torch

import stepwell as sw
from stepwell.kernels import rounding
from tests.helpers import assert_same_bits, reference_backend

BOTH = dict(state_dtype=torch.bfloat16, stochastic_rounding=True)
every_half = pytest.mark.parametrize("dtype", rounding.HALF_DTYPES, ids=str)


class Copy(sw.optim.FusedOptimizer):
    def __init__(self, params, **options):
        super().__init__(params, dict(lr=0.0), **options)

    def rule(self, w, g, s, h):
        s.a = s.b = s.c = g
        return g


def copier(dtype, *shapes, **options):
    params = [torch.zeros(shape, dtype=dtype, requires_grad=True) for shape in shapes]
    for param in params:
        param.grad_dtype = None
    return Copy(params, **BOTH, **options), params


def stored(values, dtype):
    """What a step makes of these float32 values, which both back ends must agree on."""
    results = []
    for backend in (contextlib.nullcontext, reference_backend):
        optimizer, (param,) = copier(dtype, values.shape)
        param.grad = values
        with backend():
            optimizer.step()
        results.append(param.detach())
    assert_same_bits(*results)
    assert_same_bits(*(each.signbit() & ~each.isnan() for each in results))
    return results[0]


def finite_values(dtype):
    """All from zero up, in order."""
    values = torch.arange(2**15, dtype=torch.int16).view(dtype)
    return values[values.isfinite()].float()


def test_the_bits_are_fixed():
    # Else a run that is resumed after an upgrade would end elsewhere.
    key = rounding.key(1, 2, rounding.rng_offset(3, 4), 5)
    assert [key, *rounding.random_bits(key, torch.tensor([0, 2**32 + 1])).tolist()] == [
        4253530987,
        1051935682,
        1169460865,
    ]


@every_half
def test_a_value_that_fits_stays(dtype):
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    result = stored(values.float(), dtype)
    assert_same_bits(result, values)
    assert result[0].signbit()


@every_half
@pytest.mark.parametrize("share", [1 / 64, 0.5, 0.875])
def test_each_gap_gives_one_of_its_ends(dtype, share):
    values = finite_values(dtype)
    low, high = torch.cat([values[:-1], -values[:-1]]), torch.cat([values[1:], -values[1:]])
    result = stored(low + (high - low) * share, dtype).float()
    assert ((result == low) | (result == high)).all()
    assert (result == high).double().mean() == pytest.approx(share, abs=0.008)


@every_half
def test_the_mean_over_all_bits_is_exact(dtype):
    limits = torch.finfo(dtype)
    least = limits.smallest_normal * limits.eps
    values = [math.pi, -1 / 3, limits.max * 0.9999, 2 - 2**-23, limits.smallest_normal - least / 8]
    values = torch.tensor([*values, least / 1024, -5.25 * least])
    for half in (0, 1):
        results = rounding.rounded(values, torch.arange(2**16)[:, None] << 16 * half, half, dtype)
        assert_same_bits(results.double().mean(0), values.double())


@every_half
def test_beyond_the_largest_value_nothing_is_random(dtype):
    before, largest = finite_values(dtype)[-2:].tolist()
    beyond = [largest + (largest - before) * share for share in (0, 0.49, 0.5, 0.99)]
    nans = torch.tensor([0x7F800001, 0x7FC00000, 0x7FFFFFFF, -1], dtype=torch.int32)
    values = torch.cat([torch.tensor([*beyond, math.inf]), nans.view(torch.float32)])
    values = torch.cat([values, -values]).repeat(101)
    assert_same_bits(stored(values, dtype), values.to(dtype))


def test_roundings_are_uncorrelated():
    size, errors = 2**16, []
    for seed in (0, 1, 2**64):
        optimizer, params = copier(torch.bfloat16, size, size, seed=seed)
        for _ in range(3):
            for param in params:
                param.grad = torch.full((size,), 1 + 2**-8)  # halfway
            optimizer.step()
            results = [x for p in params for x in (p, *map(optimizer.state[p].get, "abc"))]
            errors += [(each.detach() > 1) * 2.0 - 1 for each in results]
    errors, limit = torch.stack(errors), 5 / math.sqrt(size)
    assert errors.mean(1).abs().max() < limit
    # Between seeds, steps, parameters and slots.
    assert (errors @ errors.T / size - torch.eye(len(errors))).abs().max() < limit
    # Between elements at any distance, in one tensor and from one to another.
    spectra = torch.fft.rfft(errors[[0, 1, 2, 4, 8, 24]])
    for a, b in itertools.combinations_with_replacement(spectra, 2):
        assert torch.fft.irfft(a * b.conj())[1:].abs().max() / size < 1.2 * limit


def test_one_element_is_unbiased_and_uncorrelated_over_steps():
    keys = torch.tensor([rounding.key(0, step, 0, 0) for step in range(1, 2**13 + 1)])
    bits = rounding.random_bits(keys, torch.arange(4)[:, None])
    noise = (torch.cat([bits >> 16, bits & 0xFFFF]) / 2**16 - 0.5) * math.sqrt(12)
    limit = 5 / math.sqrt(len(keys))
    assert noise.mean(1).abs().max() < limit
    lagged = torch.fft.irfft(torch.fft.rfft(noise).abs() ** 2)[:, 1:] / len(keys)
    assert lagged.abs().max() < limit
