"""TensorFlow's optimizers: their argument and slot names, mapped to `stepwell.optim`."""

from __future__ import annotations

from collections.abc import Iterable
from typing import ClassVar

from torch import Tensor

from stepwell import optim
from stepwell._arguments import integer, number
from stepwell.optim._interface import state_of
from stepwell.optim._sgd import Momentum
from stepwell.v1._global_step import assert_global_step
from stepwell.v1._optimizers.adam_powers import AdamLike
from stepwell.v1._optimizers.base import Live, Optimizer

_Keys = dict[str, str]


class GradientDescentOptimizer(Optimizer):
    """Plain gradient descent."""

    def __init__(
        self, learning_rate: Live, use_locking: bool = False, name: str = "GradientDescent"
    ) -> None:
        super().__init__(use_locking, name)
        self._wrap(optim.SGD, lr=learning_rate, convention="tensorflow")


class MomentumOptimizer(Optimizer):
    """Gradient descent with momentum, or with Nesterov's."""

    _slot_keys: ClassVar[_Keys] = {"momentum": "momentum_buffer"}

    def __init__(
        self,
        learning_rate: Live,
        momentum: Live,
        use_locking: bool = False,
        name: str = "Momentum",
        use_nesterov: bool = False,
    ) -> None:
        super().__init__(use_locking, name)
        self._wrap(
            Momentum,
            lr=learning_rate,
            momentum=momentum,
            nesterov=use_nesterov,
            convention="tensorflow",
        )


class AdamOptimizer(AdamLike):
    """Adam, with epsilon added before the bias correction."""

    def __init__(
        self,
        learning_rate: Live = 0.001,
        beta1: Live = 0.9,
        beta2: Live = 0.999,
        epsilon: Live = 1e-08,
        use_locking: bool = False,
        name: str = "Adam",
    ) -> None:
        super().__init__(use_locking, name)
        self._wrap(
            optim.Adam, lr=learning_rate, betas=(beta1, beta2), eps=epsilon, convention="tensorflow"
        )

    def variables(self) -> list[Tensor]:
        """Copies of beta1_power and beta2_power, then the slots."""
        assert self._fused is not None
        slots = super().variables()
        exponent = state_of(self._fused).counts.updates + 1
        betas = self._fused.param_groups[0]["betas"] if slots else ()
        return [*(slots[0].real.new_tensor(beta**exponent) for beta in betas), *slots]


class AdagradOptimizer(Optimizer):
    """Adagrad, whose accumulator starts above zero."""

    _slot_keys: ClassVar[_Keys] = {"accumulator": "sum"}

    def __init__(
        self,
        learning_rate: Live,
        initial_accumulator_value: float = 0.1,
        use_locking: bool = False,
        name: str = "Adagrad",
    ) -> None:
        super().__init__(use_locking, name)
        start = number("initial_accumulator_value", initial_accumulator_value, above=0)
        self._wrap(
            optim.Adagrad,
            lr=learning_rate,
            initial_accumulator_value=start,
            convention="tensorflow",
        )


class AdadeltaOptimizer(Optimizer):
    """Adadelta, with TensorFlow's defaults."""

    _slot_keys: ClassVar[_Keys] = {"accum": "square_avg", "accum_update": "acc_delta"}

    def __init__(
        self,
        learning_rate: Live = 0.001,
        rho: Live = 0.95,
        epsilon: Live = 1e-08,
        use_locking: bool = False,
        name: str = "Adadelta",
    ) -> None:
        super().__init__(use_locking, name)
        self._wrap(optim.Adadelta, lr=learning_rate, rho=rho, eps=epsilon, convention="tensorflow")


class RMSPropOptimizer(Optimizer):
    """RMSProp, whose mean square starts at 1."""

    _slot_keys: ClassVar[_Keys] = {
        "rms": "square_avg",
        "mg": "grad_avg",
        "momentum": "momentum_buffer",
    }

    def __init__(
        self,
        learning_rate: Live,
        decay: Live = 0.9,
        momentum: Live = 0.0,
        epsilon: Live = 1e-10,
        use_locking: bool = False,
        centered: bool = False,
        name: str = "RMSProp",
    ) -> None:
        super().__init__(use_locking, name)
        self._wrap(
            optim.RMSprop,
            lr=learning_rate,
            alpha=decay,
            momentum=momentum,
            eps=epsilon,
            centered=centered,
            convention="tensorflow",
        )

    def _slots_in_use(self) -> _Keys:
        assert self._fused is not None
        centered = self._fused.param_groups[0]["centered"]
        return {name: key for name, key in self._slot_keys.items() if centered or name != "mg"}


class FtrlOptimizer(Optimizer):
    """FTRL-proximal, whose L1 penalty makes weights exactly zero."""

    _slot_keys: ClassVar[_Keys] = {"accum": "sum_of_squares", "linear": "linear"}

    def __init__(
        self,
        learning_rate: Live,
        learning_rate_power: float = -0.5,
        initial_accumulator_value: float = 0.1,
        l1_regularization_strength: float = 0.0,
        l2_regularization_strength: float = 0.0,
        use_locking: bool = False,
        name: str = "Ftrl",
        accum_name: str | None = None,
        linear_name: str | None = None,
        l2_shrinkage_regularization_strength: float = 0.0,
    ) -> None:
        super().__init__(use_locking, name)
        self._accum_name, self._linear_name = accum_name, linear_name  # the slots' names in files
        self._wrap(
            optim.Ftrl,
            lr=learning_rate,
            lr_power=learning_rate_power,
            initial_accumulator_value=initial_accumulator_value,
            l1=l1_regularization_strength,
            l2=l2_regularization_strength,
            l2_shrinkage=l2_shrinkage_regularization_strength,
        )

    def _slot_names(self, variable: Tensor | None = None) -> list[str]:
        return [self._accum_name or self._name, self._linear_name or self._name]


class AdagradDAOptimizer(Optimizer):
    """Adagrad with dual averaging, which counts by the global step."""

    _slot_keys: ClassVar[_Keys] = {
        "gradient_accumulator": "sum",
        "gradient_squared_accumulator": "sum_of_squares",
    }

    def __init__(
        self,
        learning_rate: Live,
        global_step: Tensor,
        initial_gradient_squared_accumulator_value: float = 0.1,
        l1_regularization_strength: float = 0.0,
        l2_regularization_strength: float = 0.0,
        use_locking: bool = False,
        name: str = "AdagradDA",
    ) -> None:
        super().__init__(use_locking, name)
        assert_global_step(global_step)
        self._global_step = global_step
        start = initial_gradient_squared_accumulator_value
        self._wrap(
            optim.AdagradDA,
            lr=learning_rate,
            initial_accumulator_value=number(
                "initial_gradient_squared_accumulator_value", start, above=0
            ),
            l1=l1_regularization_strength,
            l2=l2_regularization_strength,
        )

    def _step(self) -> int:
        return integer("global_step", self._global_step) + 1


class ProximalGradientDescentOptimizer(Optimizer):
    """Gradient descent with proximal L1 and L2 penalties."""

    def __init__(
        self,
        learning_rate: Live,
        l1_regularization_strength: float = 0.0,
        l2_regularization_strength: float = 0.0,
        use_locking: bool = False,
        name: str = "ProximalGradientDescent",
    ) -> None:
        super().__init__(use_locking, name)
        self._wrap(
            optim.ProximalSGD,
            lr=learning_rate,
            l1=l1_regularization_strength,
            l2=l2_regularization_strength,
        )


class ProximalAdagradOptimizer(Optimizer):
    """Adagrad with proximal L1 and L2 penalties."""

    _slot_keys: ClassVar[_Keys] = {"accumulator": "sum_of_squares"}

    def __init__(
        self,
        learning_rate: Live,
        initial_accumulator_value: float = 0.1,
        l1_regularization_strength: float = 0.0,
        l2_regularization_strength: float = 0.0,
        use_locking: bool = False,
        name: str = "ProximalAdagrad",
    ) -> None:
        super().__init__(use_locking, name)
        self._wrap(
            optim.ProximalAdagrad,
            lr=learning_rate,
            initial_accumulator_value=initial_accumulator_value,
            l1=l1_regularization_strength,
            l2=l2_regularization_strength,
        )


class LARSOptimizer(Optimizer):
    """`stepwell.optim.LARS`. Exclusions need variables that a module or dict has named."""

    _slot_keys: ClassVar[_Keys] = {"momentum": "momentum_buffer"}

    def __init__(
        self,
        learning_rate: Live,
        momentum: Live = 0.9,
        use_nesterov: bool = False,
        weight_decay: Live = 0.0,
        exclude_from_weight_decay: Iterable[str] | None = None,
        exclude_from_layer_adaptation: Iterable[str] | None = None,
        classic_momentum: bool = True,
        eta: float = 0.001,
    ) -> None:
        super().__init__(False, "LARSOptimizer")
        self._wrap(
            optim.LARS,
            lr=learning_rate,
            momentum=momentum,
            nesterov=use_nesterov,
            weight_decay=weight_decay,
            exclude_from_weight_decay=exclude_from_weight_decay,
            exclude_from_layer_adaptation=exclude_from_layer_adaptation,
            classic_momentum=classic_momentum,
            eta=eta,
        )

    def variables(self) -> list[Tensor]:
        """Empty, as in the original. The momentum is kept all the same: see `get_slot`."""
        return []
