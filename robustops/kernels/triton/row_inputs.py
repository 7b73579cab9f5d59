# mypy: allow-untyped-decorators
"""A block's logits and targets, after the margins and the de-biasing."""

import triton
import triton.language as tl
from triton.language import tensor

from robustops.kernels.triton.arithmetic import exp
from robustops.kernels.triton.tiles import (
    BIAS,
    INPUT,
    PRIOR,
    SCORES,
    Block,
    Logits,
    LogitsConfig,
    Tile,
    gather,
    load,
)


@triton.jit
def read_logits(batch: Logits, config: LogitsConfig, tile: Tile, block: Block) -> tensor:
    logits = load(batch, config, tile, block, batch.input, INPUT)
    if config.is_scaled:
        logits *= tile.scale
    if batch.logit_offset is not None:
        logits += gather(batch.logit_offset, block.columns, block.inside, config.dtype)
    if batch.target_margin is not None:
        labels, counted = tile.labels[:, None], tile.counted[:, None]
        margin = gather(batch.target_margin, labels, counted, config.dtype)
        logits = tl.where(block.is_target, logits - margin, logits)
    return logits


@triton.jit
def read_bias(batch: Logits, config: LogitsConfig, tile: Tile, block: Block) -> tensor:
    """The biased ensemble: summed logits under softmax, summed probabilities under sigmoid."""
    total = tl.full(block.is_target.shape, 0, config.dtype)
    for model in tl.static_range(len(batch.bias_logits)):
        logits = load(batch, config, tile, block, batch.bias_logits[model], BIAS + model)
        total += tl.sigmoid(logits) if config.is_binary else logits
    if batch.prior is not None:
        prior = load(batch, config, tile, block, batch.prior, PRIOR)
        total += prior if config.is_binary else tl.log(prior)
    return total


@triton.jit
def read_targets(batch: Logits, config: LogitsConfig, tile: Tile, block: Block) -> tensor:
    if config.is_soft:
        targets = load(batch, config, tile, block, batch.target, SCORES)
    else:
        targets = block.is_target.to(config.dtype)
    return targets


@triton.jit
def debias(
    batch: Logits, config: LogitsConfig, tile: Tile, block: Block, targets: tensor, bias: tl.tuple
) -> tensor:
    """`bias` is the ensemble's largest logit and softmax sum. NaN passes each comparison."""
    if config.is_debiased:
        biased = read_bias(batch, config, tile, block)
        if config.is_binary:
            biased = tl.where(biased > 1, 1.0, biased)
        else:
            biased = exp(biased - bias[0][:, None]) * (1 / bias[1])[:, None]
        if config.has_curriculum:
            targets *= 1 - tile.curriculum * biased
        else:
            targets -= biased
            targets = tl.where(targets < 0, 0.0, tl.where(targets > 1, 1.0, targets))
        targets = tl.where(block.inside, targets, 0.0)
    return targets
