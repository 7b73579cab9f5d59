"""The losses in float64, from torch's own functions and without any of the package's code."""

import torch
import torch.nn.functional as F


def along_classes(vector, logits):
    return vector.double().reshape(-1, *[1] * (logits.ndim - 2))


def one_hot(target, logits, ignore_index=-100):
    counted = target.long() != ignore_index
    hot = F.one_hot(target.long() * counted, logits.shape[1]) * counted.unsqueeze(-1)
    return hot.movedim(-1, 1).double()


def pseudo_labels(
    like, target, bias_logits=(), prior=None, curriculum=None, is_binary=False, ignore_index=-100
):
    y = target.double() if target.is_floating_point() else one_hot(target, like, ignore_index)
    if prior is None and not bias_logits:
        return y
    if prior is not None:
        prior = along_classes(prior, like) if prior.ndim == 1 else prior.double()
    if is_binary:
        start = 0 if prior is None else prior
        b = sum((h.double().sigmoid() for h in bias_logits), start).clamp(max=1)
    else:
        start = 0 if prior is None else prior.log()
        b = sum((h.double() for h in bias_logits), start).expand_as(y).softmax(1)
    return ((y - b).clamp(0, 1) if curriculum is None else y * (1 - curriculum * b)).detach()


def row_losses(
    logits,
    target,
    *,
    weight=None,
    ignore_index=-100,
    label_smoothing=0.0,
    sample_weight=None,
    logit_offset=None,
    target_margin=None,
    is_binary=False,
    **debias,
):
    z, is_soft = logits.double(), target.is_floating_point()
    if logit_offset is not None:
        z = z + along_classes(logit_offset, z)
    if target_margin is not None:
        z = z - one_hot(target, z, ignore_index) * along_classes(target_margin, z)
    t = pseudo_labels(z, target, **debias, is_binary=is_binary, ignore_index=ignore_index)
    weight = None if weight is None else weight.double()
    options = {"weight": weight, "label_smoothing": label_smoothing, "reduction": "none"}
    if is_binary:
        losses = F.binary_cross_entropy_with_logits(z, t, reduction="none").sum(1)
        losses = losses * counted_rows(z, target, ignore_index)
    elif is_soft:
        kept = t.sum(1) / target.double().sum(1)
        losses = kept * F.cross_entropy(z, t / kept.clamp(min=1e-300).unsqueeze(1), **options)
    else:
        losses = t.sum(1) * F.cross_entropy(z, target.long(), ignore_index=ignore_index, **options)
    return losses if sample_weight is None else losses * sample_weight.double()


def counted_rows(logits, target, ignore_index=-100):
    if target.is_floating_point():
        return torch.ones_like(logits[:, 0], dtype=torch.bool)
    return target.long() != ignore_index


def group_totals(losses, counted, group, num_groups):
    ids = group.long().reshape(*group.shape, *[1] * (losses.ndim - group.ndim)).expand_as(losses)
    sums = losses.new_zeros(num_groups).index_add(0, ids[counted], losses[counted])
    return sums, ids[counted].bincount(minlength=num_groups)


class GroupDRO:
    """The method's five steps, literally, on plain probabilities."""

    def __init__(
        self,
        num_groups,
        step_size=0.01,
        group_counts=None,
        adjustment=0.0,
        normalize=False,
        absent="compensated",
        lagged=False,
        reference_loss=0.0,
        smoothing=0.0,
        relative=False,
    ):
        counts = torch.tensor(group_counts or [1] * num_groups, dtype=torch.float64)
        self.trained = counts > 0
        adjustment = torch.tensor(adjustment, dtype=torch.float64)
        self.bonus = torch.where(self.trained, adjustment / counts.sqrt(), 0)
        self.reference = torch.tensor(reference_loss, dtype=torch.float64)
        self.start = self.q = self.trained.double() / self.trained.sum()
        self.step_size, self.normalize, self.absent = step_size, normalize, absent
        self.lagged, self.smoothing, self.u, self.v = lagged, smoothing, 0, 0
        self.relative, self.s, self.rate = relative, 0, torch.ones(num_groups, dtype=torch.float64)

    def __call__(self, sums, counts):
        present, before = counts > 0, self.q
        means = sums / counts.clamp(min=1)
        if not (present.any() and sums.isfinite().all()):
            return sums.sum()
        share, boost = self.q * present / self.q[present].sum(), 1
        if self.absent == "compensated":
            self.rate = 0.97 * self.rate + 0.03 * present.double()
            boost = torch.where(present, 1 / self.rate, 0)
            share = self.q * boost
        old_unit = (self.s / self.v if self.v else 0) if self.relative else 1
        self.v = 0.9 * self.v + share.sum()
        self.s = 0.9 * self.s + (share * means.detach().abs()).sum()
        unit = self.s / self.v if self.relative else 1
        scores = means.detach() + unit * self.bonus - self.reference
        if self.absent != "zero":
            self.u = 0.9 * self.u + (share * scores).sum()
            scores = torch.where(present, scores, self.u / self.v)
        scores = torch.where(self.trained, scores, 0)
        if scores.any():
            scores = scores / (scores.abs().sum() if self.normalize else unit)
        q = self.q * (self.step_size * scores).exp()
        self.q = (1 - self.smoothing) * q / q.sum() + self.smoothing * self.start
        q, unit = (before, old_unit) if self.lagged else (self.q, unit)
        return (q * boost * (means + unit * self.bonus)).sum()


class GroupCVaR:
    """The greedy rule, one group at a time."""

    def __init__(self, group_counts, alpha, adjustment=0.0, lagged=False):
        self.counts, self.alpha, self.lagged, self.running = group_counts, alpha, lagged, {}
        counts = torch.tensor(group_counts, dtype=torch.float64)
        self.bonus = (counts.new_tensor(adjustment) / counts.sqrt()).nan_to_num().tolist()

    @property
    def q(self):
        weights, left, total = [0.0] * len(self.counts), 1.0, sum(self.counts)
        for g in sorted(range(len(weights)), key=lambda g: -self.running.get(g, 0) - self.bonus[g]):
            weights[g] = min(self.counts[g] / total / self.alpha, left)
            left -= weights[g]
        return torch.tensor(weights, dtype=torch.float64)

    def __call__(self, sums, counts):
        if not (counts.any() and sums.isfinite().all()):
            return sums.sum()
        means, before = sums / counts.clamp(min=1), self.q
        for g in counts.nonzero().flatten().tolist():
            mean = means[g].item()
            self.running[g] = 0.9 * self.running[g] + 0.1 * mean if g in self.running else mean
        return ((before if self.lagged else self.q) * means).sum()
