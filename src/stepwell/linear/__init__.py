"""Linear models, fitted by stochastic dual coordinate ascent (SDCA).

`v1` builds TensorFlow's SDCA ops on `_groups`, `_losses` and `_minibatch`.
"""

from stepwell.linear._solver import ConvergenceWarning, Fit, fit

__all__ = ["ConvergenceWarning", "Fit", "fit"]
