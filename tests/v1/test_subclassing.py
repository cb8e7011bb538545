"""A subclass of `v1.Optimizer` gives its update through TensorFlow's methods."""

from pathlib import Path

import pytest
import torch

import stepwell as sw
from stepwell import v1
from stepwell.errors import CheckpointError
from tests.helpers import assert_same_bits


class OwnAdam(v1.Optimizer):
    """TensorFlow's Adam, with one more slot that has a shape of its own."""

    def __init__(self, rate=lambda: 0.1):
        super().__init__(use_locking=False, name="Adam")
        self._rate = rate

    def _create_slots(self, var_list):
        for name, beta in (("beta1_power", 0.9), ("beta2_power", 0.999)):
            self._create_non_slot_variable(beta, name, colocate_with=var_list[0])
        for var in var_list:
            self._zeros_slot(var, "m", self._name)
            self._get_or_make_slot_with_initializer(
                var, torch.zeros, var.shape, var.dtype, "v", "Adam"
            )
            self._get_or_make_slot(var, torch.zeros(7), "count", self._name)

    def _prepare(self):
        first, second = map(self._get_non_slot_variable, ("beta1_power", "beta2_power"))
        self._step = self._call_if_callable(self._rate) * (1 - second).sqrt() / (1 - first)

    def _resource_apply_dense(self, grad, var):
        m, v = self.get_slot(var, "m").lerp_(grad, 0.1), self.get_slot(var, "v")
        self.get_slot(var, "count").add_(1)
        return v1.op(lambda: var.sub_(self._step * m / (v.lerp_(grad**2, 0.001).sqrt() + 1e-8)))

    def _finish(self, update_ops, name_scope):
        self._get_non_slot_variable("beta1_power").mul_(0.9)
        self._get_non_slot_variable("beta2_power").mul_(0.999)


def layer():
    torch.manual_seed(0)
    return torch.nn.Linear(3, 2)


def train(model, optimizer, steps):
    for _ in range(steps):
        loss = model(torch.arange(6.0).view(2, 3)).square().sum()
        optimizer.minimize(loss, v1.get_or_create_global_step(), model.parameters())
    return model.state_dict()


def test_it_trains_as_the_built_in_one():
    own = OwnAdam()
    torch.testing.assert_close(train(layer(), own, 5), train(layer(), v1.AdamOptimizer(0.1), 5))
    assert (own.get_slot_names(), len(own.variables())) == (["count", "m", "v"], 8)
    assert v1.get_global_step() == 10


def with_saver(model, optimizer, folder):
    saver = v1.Saver(model)
    return lambda: saver.save(None, folder / "model"), lambda path: saver.restore(None, path)


def with_checkpoint(model, optimizer, folder):
    checkpoint = v1.Checkpoint(model=model, optimizer=optimizer)
    return lambda: checkpoint.save(folder / "model"), checkpoint.restore


@pytest.mark.parametrize("saving", [with_saver, with_checkpoint])
def test_its_state_is_restored_after_its_first_step_or_before(saving, tmp_path):
    model, optimizer = layer(), OwnAdam()
    save, restore = saving(model, optimizer, tmp_path)
    train(model, optimizer, 3)
    path = save()
    wanted = {name: each.clone() for name, each in train(model, optimizer, 2).items()}
    restore(path)
    assert_same_bits(train(model, optimizer, 2), wanted)
    for saves_again in (False, True):
        model, optimizer = layer(), OwnAdam()
        save, restore = saving(model, optimizer, tmp_path / "again")
        restore(path)
        if saves_again:  # before the slots have been made
            restore(save())
        assert_same_bits(train(model, optimizer, 2), wanted)
        assert optimizer.get_slot(model.bias, "count").tolist() == [5] * 7


def test_the_stored_form_of_its_non_slot_variables_keeps_opening():
    """The file holds three steps of `OwnAdam` on `layer()`. Never record it again."""
    path = Path(__file__).with_name("non-slots-version-1") / "model"
    assert sw.checkpoint.load_variable(path, "_stepwell/notes/Adam/non_slot/count_of_1")[0] == 3
    v1.Saver(model := layer()).restore(None, path)
    found = train(model, optimizer := OwnAdam(), 2)
    torch.testing.assert_close(found, train(layer(), OwnAdam(), 5))
    assert optimizer.get_slot(model.bias, "count").tolist() == [5] * 7


def test_it_takes_up_a_checkpoint_with_tensorflows_names(tmp_path):
    model, adam = layer(), v1.AdamOptimizer(0.1)
    train(model, adam, 3)
    path = v1.Saver(model).save(None, tmp_path / "model")
    wanted = train(model, adam, 2)
    v1.Saver(other := layer()).restore(None, path)
    torch.testing.assert_close(train(other, OwnAdam(), 2), wanted)


def test_a_session_refuses_to_leave_its_variables_unsaved(tmp_path):
    saved, unsaved, optimizer = layer(), layer(), OwnAdam()
    v1.get_or_create_global_step()
    scaffold = v1.Scaffold(saver=saved)
    with pytest.raises(CheckpointError, match="Adam updates variables that this session does not"):  # noqa: SIM117
        with v1.MonitoredTrainingSession(checkpoint_dir=tmp_path, scaffold=scaffold) as session:
            session.run(lambda: train(unsaved, optimizer, 1))


@pytest.mark.parametrize(
    ("method", "rows", "values"),
    [
        ("_apply_sparse", [0, 2], [1, 2]),
        ("_resource_apply_sparse", [0, 2], [1, 2]),
        ("_apply_sparse_duplicate_indices", [2, 0, 2], [1, 1, 1]),
        ("_resource_apply_sparse_duplicate_indices", [2, 0, 2], [1, 1, 1]),
    ],
)
def test_a_sparse_gradient_comes_as_rows(method, rows, values):
    seen = []

    def update(self, grad, var, indices=None):
        found = (grad.indices, grad.values) if indices is None else (indices, grad)
        seen.extend(each.flatten().tolist() for each in found)

    table = torch.nn.Embedding(3, 1, sparse=True)
    optimizer = type("Rows", (v1.Optimizer,), {method: update})(False, "Rows")
    optimizer.minimize(table(torch.tensor([2, 0, 2])).sum())
    assert seen == [rows, values]
    with pytest.raises(NotImplementedError, match="must define _apply_dense"):
        optimizer.minimize(table.weight.sum())


def test_an_update_that_a_fused_step_would_pass_over_is_refused():
    class Lazy(v1.AdamOptimizer):
        def _apply_sparse(self, grad, var): ...

    class Changed(v1.AdamOptimizer):
        def _apply_dense(self, grad, var): ...

    assert_same_bits(train(layer(), Lazy(), 2), train(layer(), v1.AdamOptimizer(), 2))
    with pytest.raises(TypeError, match=r"Lazy defines _apply_sparse\(\)"):
        Lazy().minimize(torch.nn.Embedding(3, 1, sparse=True)(torch.tensor([2])).sum())
    with pytest.raises(TypeError, match=r"Changed defines _apply_dense\(\)"):
        train(model := layer(), Changed(), 1)
    assert_same_bits(model.state_dict(), layer().state_dict())


@pytest.mark.parametrize("helper", ["_prepare", "_finish", "_apply_dense"])
def test_a_built_ins_subclass_may_call_such_a_method_by_itself(helper, tmp_path):
    def apply_gradients(self, pairs, **named):
        v1.AdamOptimizer.apply_gradients(self, getattr(self, helper)(pairs), **named)

    members = {helper: lambda self, pairs: pairs, "apply_gradients": apply_gradients}
    model, optimizer = layer(), type("Helped", (v1.AdamOptimizer,), members)()
    with pytest.warns(UserWarning, match=f"Helped defines {helper}"):
        train(model, optimizer, 1)
    v1.Saver(other := layer()).restore(None, v1.Saver(model).save(None, tmp_path / "model"))
    assert_same_bits(train(other, v1.AdamOptimizer(), 2), train(model, optimizer, 2))
