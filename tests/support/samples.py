"""One set of sample inputs, which feeds the value, gradient, gradcheck and opcheck tests."""

from dataclasses import dataclass

import torch

import robustops
from robustops.kernels.interface import Rows
from robustops.ops.family import CROSS_ENTROPY
from robustops.ops.rows import check_rows
from tests.support import oracle

FLOAT_TYPES = (torch.float64, torch.float32, torch.bfloat16, torch.float16)


def _padded(x, dim):
    return torch.cat([x, x], dim).narrow(dim, 0, x.shape[dim])


# Each returns the same values with other strides.
LAYOUTS = {
    "dense": lambda x: x,
    "transposed": lambda x: x.movedim(0, -1).contiguous().movedim(-1, 0),
    "every_other": lambda x: x.repeat_interleave(2, 1)[:, ::2],
    "padded_rows": lambda x: _padded(x, 1),
    "odd_offset": lambda x: torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape),
    "classes_last": lambda x: x.movedim(1, -1).contiguous().movedim(-1, 1),
    "shifted_tokens": lambda x: _padded(x.movedim(1, -1).contiguous(), 1).movedim(-1, 1),
    "cropped": lambda x: _padded(x, -1),
}


def row_arguments(input, target, group=None, num_groups=0, curriculum=None, **options):
    """The leading arguments of `torch.ops.robustops.cross_entropy` and its kin."""
    rows = Rows(input, target, group, num_groups=num_groups, host_curriculum=curriculum, **options)
    return CROSS_ENTROPY.arguments(check_rows(rows))


@dataclass(frozen=True)
class Sample:
    shape: tuple
    features: str = ""
    layout: str = "dense"
    num_groups: int = 3

    def __str__(self):
        parts = ["x".join(map(str, self.shape)), *self.features.split(), self.layout]
        return "-".join([*parts, f"g{self.num_groups}"])

    def build(self, device, dtype):
        has = self.features.split().__contains__
        classes, rows = self.shape[1], (self.shape[0], *self.shape[2:])
        vector_type = torch.promote_types(dtype, torch.float32)

        def matrix(values):
            return LAYOUTS[self.layout](values.to(device, dtype))

        def vector(*shape):
            return (torch.rand(*shape) + 0.25).to(device, vector_type)

        options = {}
        if has("soft"):
            target = matrix((torch.rand(self.shape) + 0.01) / (classes / 2 + 1))
        else:
            target = torch.randint(classes, rows, device=device)
            if has("ignored"):
                target[torch.rand(rows, device=device) < 0.25] = -100
                target.view(-1)[0] = 0
        for name in ("weight", "logit_offset", "target_margin"):
            if has(name):
                options[name] = vector(classes)
        if has("sample_weight"):
            options["sample_weight"] = vector(*rows)
        if has("smoothing"):
            options["label_smoothing"] = 0.1
        if biases := has("bias") + 2 * has("two_biases"):
            options["bias_logits"] = [matrix(torch.randn(self.shape)) for _ in range(biases)]
        if has("prior") or has("row_prior"):
            options["prior"] = (vector(classes) if has("prior") else vector(*self.shape)) / 2
        if has("curriculum"):
            options["curriculum"] = 0.7
        group = torch.randint(self.num_groups, rows[:1] if has("sample_groups") else rows)
        logits = matrix(3 * torch.randn(self.shape)).requires_grad_()
        return Inputs(logits, target, group.to(device), self.num_groups, options, has("binary"))


@dataclass
class Inputs:
    logits: torch.Tensor
    target: torch.Tensor
    group: torch.Tensor
    num_groups: int
    options: dict
    is_binary: bool

    @property
    def is_debiased(self):
        return self.is_binary or "bias_logits" in self.options or "prior" in self.options

    def loss(self, reduction, logits=None):
        function = robustops.cross_entropy
        if self.is_debiased:
            function = robustops.debiased_cross_entropy
        if self.is_binary:
            function = robustops.debiased_binary_cross_entropy
        logits = self.logits if logits is None else logits
        return function(logits, self.target, reduction=reduction, **self.options)

    def group_loss(self, logits=None):
        logits = self.logits if logits is None else logits
        if self.is_binary:
            losses = self.loss("none", logits)
            return robustops.group_reduce(losses, self.group, self.num_groups, mask=self.counted())
        return robustops.group_cross_entropy(
            logits, self.target, self.group, self.num_groups, **self.options
        )

    def counted(self):
        return oracle.counted_rows(self.logits, self.target)

    def expected_rows(self, logits):
        return oracle.row_losses(logits, self.target, is_binary=self.is_binary, **self.options)

    def expected_divisor(self):
        weight = self.options.get("weight")
        if weight is None or self.is_debiased or self.target.is_floating_point():
            return self.counted().sum()
        return weight.double()[self.target[self.counted()]].sum()


_EVERY_OPTION = "ignored weight logit_offset target_margin sample_weight smoothing"
_SOFT_OPTIONS = "soft weight logit_offset sample_weight smoothing"
FEATURES = (
    "ignored",
    "ignored weight logit_offset",
    _EVERY_OPTION,
    "soft",
    _SOFT_OPTIONS,
    "ignored bias",
    "prior curriculum",
    f"{_EVERY_OPTION} two_biases row_prior curriculum",
    "soft bias",
    f"{_SOFT_OPTIONS} two_biases prior curriculum",
    "binary soft",
    "binary soft two_biases prior sample_weight",
    "binary ignored bias row_prior curriculum",
)

# Small enough for numerical derivatives.
SMALL_SAMPLES = [
    *(Sample((3, 5), features) for features in FEATURES),
    Sample((2, 2, 2), "ignored sample_groups", "classes_last"),
]

SAMPLES = [
    # Both sides of every vector width and block size.
    *(Sample((37, classes), "ignored") for classes in (2, 3, 4, 5, 7, 8, 9, 16, 17, 65, 345)),
    *(Sample(shape, features) for shape in ((70, 3), (21, 67)) for features in FEATURES),
    # Several blocks of classes in a row, in both directions.
    *(Sample((3, 9001), features) for features in FEATURES[2::2]),
    *(Sample((2, 150, 9), features) for features in (FEATURES[7], FEATURES[9], FEATURES[11])),
    *(
        Sample((35, classes), "soft bias", layout)
        for classes in (6, 70)
        for layout in ("transposed", "every_other", "padded_rows", "odd_offset")
    ),
    *(
        Sample(shape, "ignored sample_groups", layout)
        for shape in ((3, 4, 5, 7), (3, 67, 11))
        for layout in ("dense", "classes_last", "shifted_tokens", "cropped")
    ),
    # Runs of rows that share a group: short, across tiles, and with blocks that are read in place.
    *(
        Sample(shape, "ignored sample_groups", num_groups=20)
        for shape in ((50, 3, 5), (30, 3, 19), (2, 21, 800))
    ),
    # Several chunks of rows, and each way of adding up groups.
    *(Sample((9001, 2), "ignored", num_groups=groups) for groups in (1, 20, 300, 1500)),
]
