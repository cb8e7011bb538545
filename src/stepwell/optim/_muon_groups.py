"""Sorts a model's parameters into those for Muon and those for AdamW."""

from __future__ import annotations

from typing import Any, cast

from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList, is_parametrized

from stepwell._variables import Patterns, compiled_patterns

_TABLES = (nn.Embedding, nn.EmbeddingBag)
_NORMS = (nn.LayerNorm, nn.RMSNorm)  # whose weights have the shape that they normalise
_USUAL_HEADS = frozenset(
    {"lm_head", "head", "classifier", "fc", "output", "score", "qa_outputs", "unembed"}
)


def muon_groups(model: nn.Module, *, exclude: Patterns = None) -> list[dict[str, Any]]:
    """A model's parameters in two groups for `Muon`: hidden matrices, and the rest for AdamW.

    The hidden matrices are the weights of linear, convolutional, attention and recurrent layers.
    Embeddings, the output layer, biases, norms, stacks of experts, and tensors that are no layer's
    weight, such as a class token, follow AdamW.

    The output layer is the one that `get_output_embeddings()` gives, or that is tied to an
    embedding, or the model's own child with a usual name such as `lm_head` or `fc`. Failing
    those, it is the last layer with a weight matrix.

    Args:
        model: The whole model. Frozen parameters are sorted too, so that they can be unfrozen.
        exclude: Regular expressions for the names of further parameters to leave to AdamW.

    Returns:
        The groups "muon" and "adamw", with the parameters' names. An empty one is left out.

    Raises:
        TypeError: If `model` is not a module.
        ValueError: If a pattern in `exclude` matches no name.

    Example:
        >>> matrices, rest = sw.optim.muon_groups(model)
        >>> optimizer = sw.optim.Muon([matrices, {**rest, "weight_decay": 0.0}], lr=8e-3)
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not its parameters, got {model!r}")
    named = dict(model.named_parameters())
    hidden = _hidden_matrices(model)
    for pattern in compiled_patterns("exclude", exclude):
        if not (excluded := {param for name, param in named.items() if pattern.search(name)}):
            raise ValueError(f"The exclusion {pattern.pattern!r} matches no parameter's name")
        hidden -= excluded
    groups = [
        {
            "params": [(name, p) for name, p in named.items() if (p in hidden) == use_muon],
            "name": label,
            "use_muon": use_muon,
        }
        for label, use_muon in (("muon", True), ("adamw", False))
    ]
    return [group for group in groups if group["params"]]


def _hidden_matrices(model: nn.Module) -> set[Tensor]:
    layers = [m for m in model.modules() if not isinstance(m, _TABLES + _NORMS) and _weights(m)]
    tables = {p for m in model.modules() if isinstance(m, _TABLES) for p in m.parameters()}
    outputs = [layer for layer in layers if not tables.isdisjoint(_weights(layer))]
    outputs += _declared_outputs(model, layers)
    others = {param for layer in outputs or layers[-1:] for param in layer.parameters()}
    weights = {p for layer in layers for p in _weights(layer) if _is_one_matrix(p, layer)}
    return weights - tables - others


def _weights(layer: nn.Module) -> list[Tensor]:
    """Its own weights of two or more dimensions, or the originals of parametrised ones."""
    own = list(layer.named_parameters(recurse=False))
    if is_parametrized(layer):
        chains = cast(dict[str, ParametrizationList], layer.parametrizations)
        own += [(name, p) for name in chains for p in chains[name].parameters(recurse=False)]
    if any(nn.parameter.is_lazy(param) for _, param in own):
        raise ValueError("The model has lazy layers. Call it once before muon_groups().")
    return [param for name, param in own if param.dim() > 1 and "weight" in name]


def _is_one_matrix(weight: Tensor, layer: nn.Module) -> bool:
    """Outside a convolution, further dimensions stack several matrices, such as experts."""
    is_stack = weight.dim() > 2 and not hasattr(layer, "kernel_size")
    return sum(size > 1 for size in weight.shape) > 1 and not (is_stack or weight.is_complex())


def _declared_outputs(model: nn.Module, layers: list[nn.Module]) -> list[nn.Module]:
    """The output layers that the model names, where it is wrapped by DDP or compiled too."""
    while len(inner := list(model.children())) == 1 and not list(model.parameters(recurse=False)):
        model = inner[0]
    found = [getattr(model, "get_output_embeddings", lambda: None)()]
    for name, child in model.named_children():
        if name in _USUAL_HEADS:  # of a head with several layers, the last is the output
            found += [each for each in child.modules() if each in layers][-1:]
    return [layer for layer in found if isinstance(layer, nn.Module)]
