"""`overwrite_logits=True` gives the same gradient, in the memory of the logits."""

import pytest
import torch
from torch.testing import assert_close

import robustops as ro
from tests.support.samples import FEATURES, Sample


def gradient_of(inputs, **options):
    inputs.options.update(options)
    return torch.autograd.grad(inputs.loss("mean"), inputs.logits)[0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "sample",
    [
        *(Sample((37, 67), FEATURES[place]) for place in (0, 2, 7, 9, 11)),
        Sample((300, 7), "ignored"),
        Sample((30, 7), FEATURES[9]),
        Sample((3, 9001), "smoothing"),
        Sample((2, 21, 288), "ignored"),
        *(Sample((3, 67, 11), "ignored", layout) for layout in ("shifted_tokens", "every_other")),
    ],
    ids=str,
)
def test_the_gradient_takes_the_place_of_the_logits(kernel_device, sample, dtype):
    inputs = sample.build(kernel_device, dtype)
    expected, version = gradient_of(inputs), inputs.logits._version
    gradient = gradient_of(inputs, overwrite_logits=True)
    assert_close(gradient, expected, rtol=0, atol=0)
    assert gradient.data_ptr() == inputs.logits.data_ptr()
    assert inputs.logits._version > version


@pytest.mark.parametrize(
    "call",
    [
        lambda z, y, h, **flag: ro.GroupDROLoss(9)(z, y, y, **flag),
        lambda z, y, h, **flag: ro.LogitAdjustedLoss(range(1, 10))(z, y, **flag),
        lambda z, y, h, **flag: ro.GGDLoss()(z, y, [h, 2 * h], **flag),
        lambda z, y, h, **flag: ro.GGDLoss(base=ro.GroupDROLoss(9))(z, y, h, group=y, **flag),
        lambda z, y, h, **flag: ro.group_cross_entropy(z, y, y, 9, **flag).mean.sum(),
    ],
)
def test_a_model_trains_the_same_and_only_its_logits_are_lost(kernel_device, call):
    weights = torch.randn(2, 5, 9, device=kernel_device, requires_grad=True)
    features, target = (
        torch.randn(20, 5, device=kernel_device),
        torch.randint(9, (20,), device=kernel_device),
    )
    results = []
    for flag in (False, True):
        logits, biased = features @ weights[0], features @ weights[1]
        loss = call(logits, target, biased, overwrite_logits=flag)
        results.append((loss, biased, torch.autograd.grad(loss, weights)))
        assert (logits._version > 0) == flag
    assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize(
    "loss_of",
    [
        lambda z, loss: loss(z.tanh()),
        lambda z, loss: (lambda logits: loss(logits) + loss(logits))(2 * z),
    ],
    ids=["after tanh", "two losses"],
)
def test_another_use_of_the_logits_raises(kernel_device, loss_of):
    leaf, target = torch.randn(4, 9, device=kernel_device), torch.arange(4, device=kernel_device)
    loss = loss_of(
        leaf.requires_grad_(), lambda z: ro.cross_entropy(z, target, overwrite_logits=True)
    )
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("case", ["expanded", "its own bias", "few classes", "second derivative"])
def test_logits_that_cannot_be_overwritten_are_kept(kernel_device, case):
    if case == "few classes" and ro.backend_name() != "triton":
        pytest.skip("the C++ measures a tile before it writes it")
    leaf = torch.randn(
        4, 2 if case == "few classes" else 9, device=kernel_device, requires_grad=True
    )
    logits = leaf[:1].expand(4, 9) if case == "expanded" else leaf
    before, target = leaf.detach().clone(), torch.arange(4, device=kernel_device) % 2
    bias = leaf.detach().flip(0) if case != "its own bias" else leaf.detach()
    gradients = [
        torch.autograd.grad(
            ro.debiased_cross_entropy(logits, target, bias, overwrite_logits=flag),
            leaf,
            create_graph=case == "second derivative",
        )
        for flag in (False, True)
    ]
    assert_close((gradients[1], leaf), (gradients[0], before), rtol=0, atol=0)


def test_compiled_code_keeps_the_logits():
    inputs = Sample((8, 9)).build("cpu", torch.float32)
    before, expected = inputs.logits.detach().clone(), gradient_of(inputs)
    compiled = torch.compile(ro.cross_entropy, fullgraph=True, backend="aot_eager")
    compiled(inputs.logits, inputs.target, overwrite_logits=True).backward()
    assert_close((inputs.logits.grad, inputs.logits), (expected, before))


def test_a_language_model_step_allocates_nothing_of_the_logits_size():
    logits = torch.randn(4, 16, 5000, requires_grad=True)
    target = torch.randint(5000, (4, 16))
    with torch.profiler.profile(profile_memory=True) as profile:
        ro.cross_entropy(logits.transpose(1, 2), target, overwrite_logits=True).backward()
    allocated = sum(max(event.self_cpu_memory_usage, 0) for event in profile.events())
    assert logits.grad.data_ptr() == logits.data_ptr()
    assert allocated < 0.01 * logits.nbytes


@pytest.mark.parametrize("context", ["checkpoint", "offloading", "compiled model"])
def test_another_use_that_autograd_would_miss(context):
    features, target = torch.randn(2, 3, 5), torch.randint(9, (2, 3))
    weight = torch.randn(5, 9, requires_grad=True)

    def model(weight):
        logits = features @ weight
        return logits.transpose(1, 2), logits.logsumexp(2).square().mean()

    def loss(flag):
        logits, z_loss = (compiled if context == "compiled model" else model)(weight)
        return ro.cross_entropy(logits, target, overwrite_logits=flag) + z_loss

    compiled = torch.compile(model, backend="aot_eager")
    run = {
        "checkpoint": lambda flag: torch.utils.checkpoint.checkpoint(
            loss, flag, use_reentrant=False
        ),
        "offloading": lambda flag: offloaded(loss, flag),
        "compiled model": loss,
    }[context]
    assert_close(*(torch.autograd.grad(run(flag), weight) for flag in (False, True)))


def offloaded(function, *arguments):
    with torch.autograd.graph.save_on_cpu():
        return function(*arguments)


def test_a_view_of_a_parameter_is_kept():
    table = torch.nn.Parameter(torch.randn(6, 9))
    before = table.detach().clone()
    ro.cross_entropy(table[:4], torch.arange(4), overwrite_logits=True).backward()
    assert torch.equal(table, before)


@pytest.mark.parametrize("end", [torch.tanh, lambda logits: logits + 1], ids=["tanh", "z-loss"])
def test_a_model_under_hooks_with_the_loss_outside(end):
    features, target = torch.randn(6, 5), torch.randint(9, (6,))
    weight = torch.randn(5, 9, requires_grad=True)

    def gradient(flag):
        with torch.autograd.graph.save_on_cpu():
            logits = end(features @ weight)
            z_loss = logits.logsumexp(1).square().mean()
        loss = ro.cross_entropy(logits, target, overwrite_logits=flag)
        return torch.autograd.grad(loss + z_loss, weight)

    assert_close(gradient(True), gradient(False))
