"""No call reaches outside a tensor, even one that changed after its arguments were checked."""

import contextlib
import re

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import robustops as ro
from tests.support.samples import FEATURES, Sample, row_arguments

OPERANDS = ("logits", "target", "group", "weight", "sample_weight", "logit_offset", "target_margin")


def swap_data(tensor):
    tensor.data = tensor.detach()[:1].clone()


def expand_data(tensor):
    tensor.data = tensor.detach()[:1].clone().expand_as(tensor)


def free_storage(tensor):
    tensor.untyped_storage().resize_(0)


def shrink_storage(tensor):
    tensor.untyped_storage().resize_(tensor.nbytes - 1)


@pytest.mark.parametrize("change", [swap_data, free_storage, shrink_storage])
@pytest.mark.parametrize("name", OPERANDS)
def test_a_tensor_changed_between_the_passes(kernel_device, name, change):
    inputs = Sample((300, 40), FEATURES[2]).build(kernel_device, torch.float32)
    loss = inputs.group_loss().mean.sum()
    change({**vars(inputs), **inputs.options}[name])
    with pytest.raises(ValueError, match=r"changed in place|freed or shrunk"):
        loss.backward()


@pytest.mark.parametrize("change", [swap_data, expand_data, free_storage, shrink_storage])
@pytest.mark.parametrize("position", range(3))
def test_an_operand_of_group_reduce_changed_between_the_passes(kernel_device, position, change):
    with kernel_device:
        operands = (
            torch.rand(300, requires_grad=True),
            torch.randint(3, (300,)),
            torch.rand(300) < 2,
        )
    loss = ro.group_reduce(*operands[:2], 3, mask=operands[2]).mean.sum()
    change(operands[position])
    with pytest.raises(ValueError, match=r"changed in place|freed or shrunk"):
        loss.backward()


def test_ids_changed_between_the_passes_are_never_used_as_an_index():
    for shape in ((300, 40), (3, 40, 100)):
        inputs = Sample(shape, "sample_groups").build("cpu", torch.float32)
        loss = inputs.group_loss().mean.sum()
        inputs.group.data.fill_(2**40)
        with contextlib.suppress(IndexError):
            loss.backward()
        assert inputs.logits.grad is None or not inputs.logits.grad.any()


def test_a_hook_that_unpacks_other_tensors(kernel_device):
    inputs = Sample((300, 40)).build(kernel_device, torch.float32)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: x[:60]):
        loss = inputs.loss("mean")
    with pytest.raises(ValueError, match="saved must be"):
        loss.backward()


def test_a_view_of_freed_storage(kernel_device):
    whole = torch.randn(300, 40, device=kernel_device)
    logits, target = whole[100:], torch.zeros(200, dtype=torch.long, device=kernel_device)
    free_storage(whole)
    with pytest.raises(ValueError, match="the storage of input has been freed"):
        ro.cross_entropy(logits, target)


@pytest.mark.parametrize("change", [swap_data, expand_data, shrink_storage])
@pytest.mark.parametrize("name", ["log_weights", "level", "absence", "_per_group"])
def test_changed_state(kernel_device, name, change):
    criterion, ids = ro.GroupDROLoss(300), torch.arange(300, device=kernel_device)
    criterion.reduce(ids.float(), ids)
    change(getattr(criterion, name))
    with pytest.raises(ValueError, match=r"changed in place|freed or shrunk"):
        criterion.reduce(ids.float(), ids)


def test_state_of_a_narrower_type(kernel_device):
    criterion, ids = ro.GroupDROLoss(3), torch.arange(3, device=kernel_device)
    criterion.reduce(ids.float(), ids)
    criterion.log_weights = criterion.log_weights.half()
    with pytest.raises(ValueError, match="was it replaced"):
        criterion.reduce(ids.float(), ids)


def _valid_calls():
    """The arguments of each registered op."""
    inputs = Sample((6, 5, 3), FEATURES[7]).build("cpu", torch.float32)
    rows = row_arguments(inputs.logits.detach(), inputs.target, inputs.group, 3, **inputs.options)
    values = (torch.rand(6, 3), inputs.group, inputs.target >= 0, 3)
    vectors = torch.rand(6), torch.rand(3), torch.rand(1)
    elements = (*values[:3], torch.rand(6, 3), *vectors, 3, True, -100, 3, 1, 1)
    totals, constants = torch.ones(1, 2, 3).double(), torch.ones(3, 3).double()
    step = (torch.float32, True, False, 1.0)
    state = [torch.zeros(size).double() for size in (3, 2, 3, 1)]
    return {
        "cross_entropy": [*rows, True],
        "cross_entropy_backward": [*rows, torch.ones(7, 6, 3), torch.ones(3)],
        "pseudo_labels": [*rows],
        "group_reduce": [*values, False],
        "group_reduce_backward": [*values, None, torch.ones(3)],
        "element_loss": [*elements, False],
        "element_loss_backward": [*elements, None, torch.ones(3)],
        "dro_step": [totals, constants, *state[:2], *step, 0.1, 0.0, False, True, *state[2:]],
        "cvar_step": [totals, constants, state[0], state[2], *step, 0.5],
        "average_": [[torch.ones(40)], [torch.ones(40)], torch.tensor(0.5)],
    }


class Subclass(torch.Tensor):
    pass


DAMAGES = {
    "short": lambda x: x[:1].clone() if x.ndim else x,
    "long": lambda x: torch.cat([x, x]) if x.ndim else x.repeat(2),
    "empty": lambda x: x.new_empty(0, *x.shape[1:]),
    "flat": lambda x: x.flatten(),
    "deep": lambda x: x[..., None, None],
    "scalar": lambda x: x.new_ones(()),
    "expanded": lambda x: x.new_ones(()).expand_as(x),
    "reversed": lambda x: x.permute(tuple(reversed(range(x.ndim)))),
    "bytes": lambda x: x.to(torch.uint8),
    "halves": lambda x: x.half(),
    "complex": lambda x: x.to(torch.complex64),
    "huge values": lambda x: torch.full_like(x, 2**40, dtype=torch.int64).to(x.dtype),
    "meta": lambda x: x.to("meta"),
    "sparse": lambda x: x.to_sparse(),
    "subclass": lambda x: x.as_subclass(Subclass),
    "freed": lambda x: (free_storage(x := x.clone()), x)[1],
    "absent": lambda x: None,
}


def _damaged(argument, damage, number):
    if isinstance(argument, list):
        return [_damaged(argument[0], damage, number), *argument[1:]]
    if isinstance(argument, torch.Tensor):
        return DAMAGES[damage](argument)
    return type(argument)(number) if isinstance(argument, int | float) else argument


@pytest.mark.parametrize("op", _valid_calls())
@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(data=st.data())
def test_registered_ops_answer_or_refuse(op, data):
    """Under the sanitizers, this also shows that they stay in bounds."""
    arguments = _valid_calls()[op]
    run = getattr(torch.ops.robustops, op).default
    run(*arguments)
    for place in data.draw(st.sets(st.integers(0, len(arguments) - 1), min_size=1, max_size=2)):
        damage = data.draw(st.sampled_from(list(DAMAGES)))
        number = data.draw(st.sampled_from([0, 1, -1, 2, 2**31, 2**40]))
        arguments[place] = _damaged(arguments[place], damage, number)
    message = ""
    try:
        run(*arguments)
    except (TypeError, ValueError, IndexError) as error:
        message = str(error)
    except RuntimeError as error:
        # Torch refuses what does not fit the schema, or has no memory, before we see it.
        if not re.search(
            "Expected a value of type|Unable to cast|setStorage|meta tensor", str(error)
        ):
            raise
    # The kernels' last guard is only for tensors that changed after their check.
    assert "changed in place" not in message
