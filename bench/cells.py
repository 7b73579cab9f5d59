"""The cells of each loss table, by device type."""

from bench.problems import Problem

DRO, ADJUSTED, DEBIASED = "GroupDROLoss", "LogitAdjustedLoss", "debiased_cross_entropy"
BINARY, PLAIN = "debiased_binary_cross_entropy", "cross_entropy"
GROUP_METHODS = (DRO, "GroupCVaRLoss", "group_cross_entropy", "group_reduce")
GROUP_METHODS += (f"{DRO} sigmoid", f"{DRO} squared")


def _in_both_types(problems: list[Problem]) -> list[Problem]:
    return [p._replace(dtype=dtype) for dtype in ("float32", "bfloat16") for p in problems]


def _group_dro(*sizes: tuple[int, int, int]) -> list[Problem]:
    return _in_both_types([Problem(DRO, size[:2], size[2]) for size in sizes])


def _debiasing(shapes: list[tuple[int, int]], answers: list[tuple[int, int]]) -> list[Problem]:
    on_ids = [Problem(method, shape) for method in (ADJUSTED, DEBIASED) for shape in shapes]
    on_scores = [
        Problem(method, shape, 0, "sparse scores")
        for method in (DEBIASED, BINARY)
        for shape in answers
    ]
    return _in_both_types(on_ids + on_scores)


def _options(few: tuple[int, int], many: tuple[int, int]) -> list[Problem]:
    options = ("class weights", "smoothing", "ignored rows", "soft targets", "no reduction")
    return [
        problem
        for shape in (few, many)
        for problem in (
            *(Problem(PLAIN, shape, 0, option) for option in ("", *options, "no_grad")),
            *(Problem(PLAIN, shape, dtype=dtype) for dtype in ("float16", "float64")),
            Problem(DEBIASED, shape, 0, "soft targets"),
            Problem(DRO, shape, 50, "class weights, smoothing, ignored rows"),
            Problem(DRO, shape, 50, "one dominant group"),
        )
    ]


def _layouts(samples: int) -> list[Problem]:
    images = [(samples, 21, 129, 129), (samples, 150, 64, 64)]
    tokens = (samples, 50257, 127)
    return [
        *(
            Problem(method, shape, groups, layout)
            for method, groups, shape in ((PLAIN, 0, images[0]), (DRO, 3, images[1]))
            for layout in ("", "channels last")
        ),
        Problem(ADJUSTED, images[0], 0, "ignored rows", "bfloat16"),
        Problem(PLAIN, tokens, 0, "shifted tokens"),
        Problem(PLAIN, tokens, 0, "tokens"),
        Problem(PLAIN, tokens, 0, "tokens, overwrite_logits"),
        Problem(DRO, tokens, 3, "shifted tokens", "bfloat16"),
        Problem(DRO, tokens, 3, "tokens, overwrite_logits", "bfloat16"),
    ]


def _interfaces(small: tuple[int, int], large: tuple[int, int]) -> list[Problem]:
    methods = {
        "CrossEntropyLoss": 0,
        "group_cross_entropy": 12,
        "group_reduce": 12,
        "GroupCVaRLoss": 12,
        "ImportanceWeightedLoss": 12,
        "PairwiseMarginLoss.ldam": 0,
        "GGDLoss": 0,
    }
    stateful = {DRO: 12, ADJUSTED: 0, "GGDLoss": 0}
    return [
        *(Problem(name, shape, size) for name, size in methods.items() for shape in (small, large)),
        Problem("pseudo_labels", large, 0, "soft targets, no_grad"),
        *(
            Problem(name, large, size, interface)
            for interface in ("compiled", "no_grad")
            for name, size in stateful.items()
        ),
        *(Problem(name, small, size, "compiled") for name, size in stateful.items()),
        Problem(DRO, (4096, 10), 12, "compiled"),
    ]


def _elements(*shapes: tuple[int, int]) -> list[Problem]:
    weighted = "ImportanceWeightedLoss"
    methods = {f"{name} {loss}": 8 for name in (DRO, weighted) for loss in ("sigmoid", "squared")}
    methods[f"{ADJUSTED} sigmoid"] = 0
    return [Problem(name, shape, groups) for name, groups in methods.items() for shape in shapes]


TABLES = {
    "cpu": {
        "Group DRO": _group_dro(
            *((128, 2, 4), (4096, 10, 16), (65536, 2, 4), (1048576, 2, 16), (65536, 10, 100)),
            *((16384, 100, 100), (4096, 1000, 64), (16384, 1000, 64), (2048, 32000, 8)),
        ),
        "Odd sizes": _group_dro(
            *((50001, 3, 2), (262144, 7, 100000), (30011, 17, 1000), (20011, 65, 30)),
            *((9973, 345, 6), (1201, 3129, 65), (333, 50257, 22)),
        ),
        "Logit adjustment and de-biasing": _debiasing(
            [(128, 10), (65536, 10), (4096, 100), (4096, 1000), (1024, 8142)],
            [(512, 3129), (4096, 3129)],
        ),
        "Binary, multi-label and regression": _elements((10000, 1), (1000003, 1), (20011, 14)),
        "Options": _options((40009, 7), (6007, 345)),
        "Layouts": _layouts(4),
        "Interfaces": _interfaces((200, 5), (30011, 65)),
        "Threads": [
            problem._replace(threads=threads)
            for threads in (1, 2)
            for problem in (
                Problem(DRO, (100003, 3), 8),
                Problem(DRO, (5003, 345), 8, dtype="bfloat16"),
                Problem(ADJUSTED, (20011, 65)),
                Problem(DEBIASED, (701, 3129)),
            )
        ],
    },
    "cuda": {
        "Group DRO": _group_dro(
            *((128, 2, 4), (16777216, 2, 16), (1048576, 10, 100), (1048576, 7, 100000)),
            *((262144, 100, 100), (65536, 1000, 64), (32768, 4096, 8), (8192, 50257, 22)),
            (2048, 262144, 8),
        ),
        "Logit adjustment and de-biasing": _debiasing(
            [(1048576, 10), (65536, 1000), (16384, 8142)], [(32768, 3129)]
        ),
        "Binary, multi-label and regression": _elements((16777216, 1), (1000003, 14)),
        "Options": _options((2000003, 7), (200003, 345)),
        "Layouts": _layouts(32),
        "Interfaces": _interfaces((200, 5), (1000003, 65)),
    },
}

# Each pair is a problem that is already out of cache, and one with ten times as much of something.
GROWTH = {
    "rows": (Problem(DRO, (2_000_000, 7), 16), Problem(DRO, (20_000_000, 7), 16)),
    "classes": (Problem(DRO, (4000, 5003), 16), Problem(DRO, (4000, 50030), 16)),
    "groups": (Problem(DRO, (2_000_000, 3), 100_000), Problem(DRO, (2_000_000, 3), 1_000_000)),
    "rows and groups": (
        Problem("GroupCVaRLoss", (2_000_000, 3), 100_000),
        Problem("GroupCVaRLoss", (20_000_000, 3), 1_000_000),
    ),
}
