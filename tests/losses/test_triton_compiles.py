"""Every Triton loss kernel compiles for sm_80 and sm_90 without spills. This needs no GPU."""

from collections import Counter

import pytest
import torch

import robustops
from tests.losses.samples import FEATURES, Sample
from tests.triton_compiler import compile_launches

pytest.importorskip("triton")


def _run(sample, dtype):
    inputs = sample.build("cpu", dtype)
    inputs.group_loss().mean.sum().backward()
    return inputs


def launch_wide_rows():
    for classes in (1000, 4096, 262144):
        _run(Sample((2, classes)), torch.bfloat16)


def launch_aligned_layouts():
    _run(Sample((64, 16), "ignored"), torch.bfloat16)
    _run(Sample((64, 3136), "soft bias"), torch.bfloat16)
    _run(Sample((2, 21, 32, 32), "ignored sample_groups"), torch.bfloat16)
    _run(Sample((2, 50304, 7), "ignored", "shifted_tokens"), torch.bfloat16)


def launch_a_sweep():
    for rows in range(2, 50, 3):
        logits, ids = torch.zeros(rows, 10, requires_grad=True), torch.zeros(rows, dtype=torch.long)
        criterion = robustops.GroupDROLoss(4, step_size=1 / rows, label_smoothing=1 / rows)
        criterion(logits, ids, ids, bias_logits=logits, curriculum=1 / rows).backward()
        # Sequences of many lengths, as padded batches have.
        tokens = torch.zeros(2, rows, 4096, requires_grad=True)
        robustops.cross_entropy(tokens.mT, ids.expand(2, rows)).backward()


def launch_every_kernel():
    for shape, features, dtype, groups in (
        ((64, 2), "ignored", torch.float32, 4),
        ((64, 10), "ignored bias", torch.bfloat16, 100),
        ((64, 100), FEATURES[7], torch.float16, 2000),
        ((2, 21, 256), "ignored weight sample_groups", torch.float32, 16),
        ((2, 3129), FEATURES[11], torch.bfloat16, 16),
        ((2, 50257), FEATURES[9], torch.float64, 1024),
    ):
        inputs = _run(Sample(shape, features, num_groups=groups), dtype)
    robustops.pseudo_labels(inputs.target, inputs.options["bias_logits"])
    Sample((64, 2), "weight").build("cpu", torch.float32).loss("mean")
    for groups in (4, 1024):
        losses, group = torch.ones(64), torch.zeros(64, dtype=torch.long)
        robustops.GroupDROLoss(groups, normalize=groups > 4).reduce(losses, group)
        robustops.GroupCVaRLoss([1] * groups).reduce(losses, group)
    robustops.GroupDROLoss(100_000, absent="zero", lagged=True).reduce(losses, group)
    robustops.GroupDROLoss(4).eval().reduce(losses, group)


def test_no_kernel_spills():
    records = compile_launches(launch_every_kernel)
    assert [record for record in records if record["spilled_bytes"]] == []
    assert len({record["kernel"] for record in records}) == 10
    checking = {"row_losses_kernel", "_compare_kernel", "_dro_kernel", "_cvar_kernel"}
    assert checking <= {record["kernel"] for record in records if record["has_assertions"]}


def test_wide_rows_use_128_bit_loads():
    records = [r for r in compile_launches(launch_wide_rows) if r["kernel"].startswith("row_")]
    assert len(records) == 12
    assert [r for r in records if r["spilled_bytes"] or not r["has_128_bit_loads"]] == []


def test_aligned_layouts_use_128_bit_loads():
    records = [r for r in compile_launches(launch_aligned_layouts) if "row_" in r["kernel"]]
    assert len(records) == 16
    assert [r for r in records if r["spilled_bytes"] or not r["has_128_bit_loads"]] == []


def test_a_sweep_over_sizes_and_settings_compiles_few_variants():
    """Each of the two losses compiles once for sizes that 16 divides, and once for the rest."""
    records = compile_launches(launch_a_sweep)
    variants = Counter(record["kernel"] for record in records if record["architecture"] == 90)
    assert variants["row_losses_kernel"] >= 2
    assert max(variants.values()) <= 4, variants
