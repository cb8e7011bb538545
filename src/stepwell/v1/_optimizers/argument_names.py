"""An error about a setting names it as the user did: by TensorFlow's name, not by ours."""

import re

_TENSORFLOWS = {
    "lr": "learning_rate",
    "lr_power": "learning_rate_power",
    "betas[0]": "beta1",
    "betas[1]": "beta2",
    "eps": "epsilon",
    "alpha": "decay",
    "nesterov": "use_nesterov",
    "l1": "l1_regularization_strength",
    "l2": "l2_regularization_strength",
    "l2_shrinkage": "l2_shrinkage_regularization_strength",
}


def rename_setting(error: Exception) -> None:
    """Reword, in place, an error that starts with the name of a setting."""
    found = re.match(r"(\S+)(?: of parameter group 0)?( (?:at step|must) .*)", str(error))
    if found and found[1] in _TENSORFLOWS:
        error.args = (_TENSORFLOWS[found[1]] + found[2],)
