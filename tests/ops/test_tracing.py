"""torch.compile and the other tracers see the ops, and agree with eager mode."""

from collections import Counter

import pytest
import torch
from torch._dynamo.testing import CompileCounter
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import robustops as ro
from tests.support.samples import Sample
from tests.support.triton_compiler import compile_launches


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


class EveryLoss(torch.nn.Module):
    def __init__(self):
        super().__init__()
        counts = [5, 4, 3, 2, 1]
        self.dro, self.cvar = ro.GroupDROLoss(3, step_size=0.5), ro.GroupCVaRLoss([3, 2, 1])
        self.ggd, self.adjusted = ro.GGDLoss(5), ro.LogitAdjustedLoss(counts, tau=2)
        self.ldam, self.plain = ro.PairwiseMarginLoss.ldam(counts), ro.CrossEntropyLoss(counts)
        self.importance = ro.ImportanceWeightedLoss([3, 0, 1, 2])

    def forward(self, logits, target, group, share):
        rows, biased = ro.cross_entropy(logits, target, reduction="none"), logits.sin()
        losses = [
            self.dro(logits, target, group),
            self.cvar.reduce(rows, group, target >= 0),
            self.ggd(logits, target, biased),
            *(criterion(logits, target) for criterion in (self.adjusted, self.ldam, self.plain)),
            self.plain(logits, target, reduction="none").sum(),
            self.importance(logits, target, group + (group > 0)),
            ro.debiased_cross_entropy(logits, target, biased, curriculum=share),
            ro.group_reduce(rows, group, 3).sum[2],
            ro.group_cross_entropy(logits, target, group, 3).mean[1],
            ro.debiased_binary_cross_entropy(logits, ro.pseudo_labels(target, biased), biased),
            ro.adjust_logits(logits, self.plain.weight).mean(),
        ]
        return torch.stack(losses)


def run(module, inputs):
    share = 1 / len(inputs.logits)
    losses = module(inputs.logits, inputs.target, inputs.group, share)
    return losses, torch.autograd.grad(losses.sum(), inputs.logits)


def assert_compiled_equals_eager(device, backend, samples):
    eager, module = EveryLoss(), EveryLoss()
    compiled = torch.compile(module, fullgraph=True, backend=backend)
    for sample in samples:
        inputs = sample.build(device, torch.float32)
        assert_close(run(compiled, inputs), run(eager, inputs))
        assert_close(module.state_dict(), eager.state_dict())


def test_every_loss_compiles_whole(device):
    assert_compiled_equals_eager(device, "aot_eager", [Sample((16, 5), "ignored")] * 2)


def test_inductor_keeps_strides_and_state():
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    sample = Sample((4, 5, 3, 2), "ignored sample_groups", "classes_last")
    assert_compiled_equals_eager(device, "inductor", [sample] * 2)


def test_sweeps_do_not_recompile():
    """The batch size changes, and with it lambda, while the curriculum takes its own steps."""
    counter = CompileCounter()
    assert_compiled_equals_eager("cpu", counter, [Sample((rows, 5)) for rows in range(6, 11)])
    assert counter.frame_count <= 2


def launch_a_sweep():
    for rows in (17, 33, 100, 129, 1001, 50_001):
        inputs = Sample((rows, 10), "bias").build("cpu", torch.float32)
        criterion = ro.GroupDROLoss(3, step_size=1 / rows)
        batch = inputs.logits, inputs.target, inputs.group
        criterion(*batch, **inputs.options, curriculum=1 / rows).backward()


def test_sweeps_compile_each_triton_kernel_once():
    """Triton itself adds a variant for a size of 1, and one for multiples of 16."""
    pytest.importorskip("triton")
    variants = Counter((r["kernel"], r["architecture"]) for r in compile_launches(launch_a_sweep))
    assert set(variants.values()) == {1}


def test_compiled_micro_batches():
    inputs = Sample((8, 3), "ignored").build("cpu", torch.float32)
    split, whole = ro.GroupDROLoss(3, step_size=1), ro.GroupDROLoss(3, step_size=1, lagged=True)
    compiled = torch.compile(split, fullgraph=True, backend="aot_eager")
    batch = (inputs.logits, inputs.target, inputs.group)
    for _ in range(3):
        with split.accumulate(inputs.target.split(4), inputs.group.split(4)):
            loss = sum(map(compiled, *(x.split(4) for x in batch)))
        assert_close(loss, whole(*batch))
    assert_close(split.state_dict(), whole.state_dict())


def test_a_compiled_step_checks_ids_and_keeps_an_infinite_loss():
    criterion = torch.compile(ro.GroupDROLoss(2).reduce, fullgraph=True, backend="aot_eager")
    losses = torch.tensor([torch.inf, 1], requires_grad=True)
    assert criterion(losses, torch.tensor([0, 1])) == torch.inf
    with pytest.raises(IndexError, match="group holds 2"):
        criterion(losses, torch.tensor([0, 2]))


@pytest.mark.parametrize("tracer", ["make_fx", "pre_dispatch"])
def test_tracers_record_the_op_rather_than_its_result(tracer):
    def loss(logits, target):
        return ro.cross_entropy(logits, target)

    example, other = ((torch.randn(4, 3), torch.randint(3, (4,))) for _ in range(2))
    traced = make_fx(loss, pre_dispatch=tracer == "pre_dispatch")(*example)
    assert_close(traced(*other), loss(*other))
