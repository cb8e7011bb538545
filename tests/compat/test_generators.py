"""Needs `torch.mps._default_mps_generator`."""

import pytest
import torch

from stepwell._compat.generators import has_mps_generator


@pytest.mark.parametrize("made", [None, torch.Generator()])
def test_the_generator_is_found_once_it_is_made(made, monkeypatch):
    monkeypatch.setattr(torch.mps, "_default_mps_generator", made)  # which fails if it is renamed
    assert has_mps_generator() == (made is not None)
