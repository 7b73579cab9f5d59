"""What the Triton loss kernels compile to. This needs no GPU."""

from collections import Counter

import pytest
import torch

import robustops
from tests.support.samples import FEATURES, LAYOUTS, Sample
from tests.support.triton_compiler import compile_launches

pytest.importorskip("triton")


def _run(sample, dtype):
    inputs = sample.build("cpu", dtype)
    inputs.group_loss().mean.sum().backward()
    return inputs


def _empty_batch(*shape, dtype=torch.float32):
    """Nothing runs, so the logits' memory is never touched."""
    return torch.empty(shape, dtype=dtype, requires_grad=True), torch.zeros(shape[0]).long()


def launch_wide_rows():
    """Whole and split rows, of an odd size and an even one, with the gradient early and late."""
    for shape in ((600, 50257), (4, 262144), (4096, 4096)):
        logits, ids = _empty_batch(*shape, dtype=torch.bfloat16)
        robustops.cross_entropy(logits, ids).backward()
    logits, ids = _empty_batch(600, 50257, dtype=torch.bfloat16)
    robustops.GroupDROLoss(8)(logits, ids, ids)


def launch_other_layouts():
    _run(Sample((64, 16), "ignored"), torch.bfloat16)
    _run(Sample((64, 3129), "soft bias"), torch.bfloat16)
    _run(Sample((2, 21, 32, 32), "ignored sample_groups"), torch.bfloat16)
    _run(Sample((2, 50304, 7), "ignored", "shifted_tokens"), torch.bfloat16)


def launch_a_sweep():
    for rows in range(2, 50, 3):
        logits, ids = _empty_batch(rows, 10)
        criterion = robustops.GroupDROLoss(4, step_size=1 / rows, label_smoothing=1 / rows)
        criterion(logits, ids, ids, bias_logits=logits.detach(), curriculum=1 / rows).backward()
        # Sequences of many lengths, as padded batches have.
        tokens = torch.zeros(2, rows, 4096, requires_grad=True)
        robustops.cross_entropy(tokens.mT, ids.repeat(2, 1)).backward()
    robustops.cross_entropy(LAYOUTS["odd_offset"](tokens).mT, ids.repeat(2, 1))


def launch_each_kernel_once():
    logits, ids = _empty_batch(4, 50257, dtype=torch.bfloat16)
    robustops.GroupDROLoss(4)(logits, ids, ids).backward()
    robustops.pseudo_labels(ids, logits.detach())
    robustops.GroupDROLoss(100_000).reduce(torch.ones(4), ids)
    robustops.average_([torch.ones(9)], [torch.ones(9)], 0.5)


def launch_every_path():
    for shape, features, dtype, groups in (
        ((64, 2), "ignored", torch.float32, 4),
        ((64, 10), "ignored bias", torch.bfloat16, 100),
        ((64, 100), FEATURES[7], torch.float16, 2000),
        ((2, 21, 256), "ignored weight sample_groups", torch.float32, 16),
        ((2, 3129), FEATURES[11], torch.bfloat16, 16),
        ((2, 50257), FEATURES[9], torch.float64, 1024),
    ):
        _run(Sample(shape, features, num_groups=groups), dtype)
    logits, ids = _empty_batch(64, 2)
    robustops.GroupCVaRLoss([1] * 1024)(logits, ids, ids)
    robustops.GroupDROLoss(4, loss="sigmoid", normalize=True)(
        logits, torch.ones(64, 2), ids
    ).backward()
    logits, ids = _empty_batch(600, 50257, dtype=torch.bfloat16)
    robustops.GroupDROLoss(22, lagged=True)(logits, ids, ids)


def failing(records, is_right):
    return [record for record in records if not is_right(record)]


def stays_in_registers(record):
    """To fit one more program, the assembler may park a few values outside the inner loops."""
    return record["spilled_bytes"] <= 32 and not any(loop["spills"] for loop in record["loops"])


@pytest.mark.parametrize("architecture", ["80", "gfx942"])
def test_every_kernel_compiles_for_other_gpus(architecture):
    records = compile_launches(launch_each_kernel_once, [architecture])
    assert len({record["kernel"] for record in records}) == 6
    assert failing(records, stays_in_registers) == []


def test_no_path_spills_or_adds_floats_atomically():
    records = compile_launches(launch_every_path)
    assert failing(records, lambda r: stays_in_registers(r) and not r["has_float_atomics"]) == []
    # Only the rows' losses against soft targets have no id to check.
    assert len(failing(records, lambda r: r["has_assertions"] or "forward" not in r["kernel"])) == 1


def test_a_wide_bfloat16_row_costs_few_instructions_for_each_logit():
    """A 128-bit load holds eight logits. A loop that also stores them writes the gradient."""
    records = compile_launches(launch_wide_rows)
    assert len(records) == 7
    for record in records:
        loops = [loop for loop in record["loops"] if loop["exponentials"] and loop["loads"]]
        assert loops, record
        assert stays_in_registers(record), record
        for loop in loops:
            assert loop["stores"] == loop["loads"] or record["kernel"] == "forward_kernel", record
            assert loop["instructions"] / (8 * loop["loads"]) <= (20 if loop["stores"] else 14), (
                record
            )


def test_other_layouts_use_128_bit_accesses():
    records = compile_launches(launch_other_layouts)
    assert len(records) == 8
    assert failing(records, lambda r: r["has_128_bit_loads"] and stays_in_registers(r)) == []
    assert failing(records, lambda r: r["has_128_bit_stores"] or "forward" in r["kernel"]) == []


def test_a_sweep_over_sizes_and_settings_compiles_few_variants():
    """Each of the two losses compiles once for sizes that 16 divides, and once for the rest."""
    variants = Counter(record["kernel"] for record in compile_launches(launch_a_sweep))
    assert variants == {"forward_kernel": 5, "backward_kernel": 4}
