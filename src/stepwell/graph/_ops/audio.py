"""The features of TensorFlow's speech models. They work in float64 where the device has it."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from stepwell._devices import widened
from stepwell.graph._ops.table import op

_QUIETEST = 1e-12


@op("AudioSpectrogram")
def audio_spectrogram(
    sound: Tensor, *, window_size: int, stride: int, magnitude_squared: bool = False
) -> Tensor:
    """A spectrogram, from (samples, channels) to (channels, frames, frequencies)."""
    length = 1 << (window_size - 1).bit_length()
    if len(sound) < window_size:
        return sound.new_zeros(sound.shape[1], 0, length // 2 + 1)
    frames = widened(sound.detach()).T.unfold(1, window_size, stride)
    window = torch.hann_window(window_size, dtype=frames.dtype, device=sound.device)
    magnitude: Tensor = torch.fft.rfft(frames * window, length).abs()
    return (magnitude.square() if magnitude_squared else magnitude).to(sound.dtype)


def _counting(stop: int) -> Tensor:
    return torch.arange(stop, dtype=torch.float64, device="cpu")


def _mel(hertz: Tensor) -> Tensor:
    return 1127 * torch.log1p(hertz / 700)


def _filterbank(bins: int, rate: int, lowest: float, highest: float, count: int) -> Tensor:
    """Overlapping triangles, evenly spaced in mels: (bins, count)."""
    width, index = rate / 2 / (bins - 1), _counting(bins)
    first, last = int(1.5 + lowest / width), int(highest / width)
    if last >= bins:
        raise ValueError(f"sound sampled at {rate} Hz has no frequencies up to {highest} Hz")
    low, high = _mel(index.new_tensor([lowest, highest]))
    position = (_mel(index * width) - low) / (high - low) * (count + 1)
    heights: Tensor = (1 - (position.unsqueeze(1) - _counting(count) - 1).abs()).clamp(min=0)
    return heights * ((index >= first) & (index <= last)).unsqueeze(1)


@op("Mfcc")
def mfcc(
    spectrogram: Tensor,
    sample_rate: Tensor,
    *,
    upper_frequency_limit: float = 4000.0,
    lower_frequency_limit: float = 20.0,
    filterbank_channel_count: int = 40,
    dct_coefficient_count: int = 13,
) -> Tensor:
    count, magnitude = filterbank_channel_count, widened(spectrogram.detach()).sqrt()
    limits = lower_frequency_limit, upper_frequency_limit
    if not 0 <= limits[0] < limits[1] or dct_coefficient_count > count:
        raise ValueError(
            f"{count} filters from {limits[0]} to {limits[1]} Hz cannot give "
            f"{dct_coefficient_count} coefficients"
        )
    filters = _filterbank(magnitude.shape[2], int(sample_rate), *limits, count).to(magnitude)
    angles = (_counting(count) + 0.5).outer(_counting(dct_coefficient_count))
    cosines = math.sqrt(2 / count) * torch.cos(angles * math.pi / count).to(magnitude)
    return ((magnitude @ filters).clamp(min=_QUIETEST).log() @ cosines).to(spectrogram.dtype)
