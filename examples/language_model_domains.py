"""Group DRO for a small byte-level language model, with one domain per sequence.

    python examples/language_model_domains.py                 # code, prose and random digits
    python examples/language_model_domains.py a.txt b.txt     # one domain for each file

Domains differ in how low their loss can go, so plain Group DRO gives nearly all the weight to the
noisiest. As in DoReMi (Xie et al., arXiv 2305.10429), a first model is trained on equal weights,
and Group DRO then follows each domain's excess over that model's loss.
"""

import argparse
import inspect
import random
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import robustops

CONTEXT, WIDTH, HEADS, LAYERS = 64, 64, 4, 2
START, VOCABULARY, PADDING = 256, 257, -100
HELD_OUT_SHARE, MIN_SEQUENCES, MAX_BYTES = 0.1, 10, 200_000


class Sequences(NamedTuple):
    tokens: Tensor  # (N, CONTEXT), padded on the right
    domains: Tensor  # (N,)


class LanguageModel(nn.Module):
    """Returns each token's loss, 0 for padding, and never holds the whole batch's logits."""

    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.positions = nn.Parameter(torch.zeros(CONTEXT, WIDTH))
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(
                WIDTH, HEADS, 4 * WIDTH, dropout=0.0, batch_first=True, norm_first=True
            )
            for _ in range(LAYERS)
        )
        self.norm = nn.LayerNorm(WIDTH)
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)

    def forward(self, tokens: Tensor) -> Tensor:
        previous = F.pad(tokens[:, :-1], (1, 0), value=START).clamp(min=0)
        hidden = self.embedding(previous) + self.positions
        causal = nn.Transformer.generate_square_subsequent_mask(CONTEXT, tokens.device)
        for layer in self.layers:
            hidden = layer(hidden, causal, is_causal=True)
        losses = F.linear_cross_entropy(
            self.norm(hidden).flatten(0, 1),
            self.head.weight,
            tokens.flatten(),
            reduction="none",
            ignore_index=PADDING,
            # Without options, torch computes all the logits at once.
            options=nn.LinearCrossEntropyOptions(),
        )
        return losses.view_as(tokens)


def train(
    criterion: robustops.GroupDROLoss, data: Sequences, steps: int, batch_size: int, seed: int
) -> LanguageModel:
    torch.manual_seed(seed)
    model = LanguageModel().to(data.tokens.device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
    sampler = robustops.BalancedSampler(data.domains, steps * batch_size, seed=seed)
    for rows in torch.utils.data.BatchSampler(sampler, batch_size, drop_last=False):
        tokens, domains = data.tokens[rows], data.domains[rows]
        # Without the mask, padding would count as tokens with no loss.
        loss = criterion.reduce(model(tokens), domains, mask=tokens != PADDING)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return model


@torch.no_grad()
def domain_losses(model: LanguageModel, data: Sequences, num_domains: int) -> Tensor:
    losses = torch.cat([model(tokens) for tokens in data.tokens.split(256)])
    mask = data.tokens != PADDING
    return robustops.group_reduce(losses, data.domains, num_domains, mask=mask).mean


def built_in_texts(seed: int) -> list[tuple[str, bytes]]:
    draw = random.Random(seed)
    digits = ("".join(draw.choices("0123456789abcdef", k=draw.randint(8, 64))) for _ in range(2000))
    return [
        ("code", inspect.getsource(argparse).encode()),
        ("prose", "\n".join(dict.fromkeys(topics.values())).encode()[:MAX_BYTES]),
        ("random digits", "\n".join(digits).encode()),
    ]


def read_text(path: Path) -> tuple[str, bytes]:
    with path.open("rb") as file:
        return str(path), file.read(MAX_BYTES)


def split(texts: list[tuple[str, bytes]], device: str) -> list[Sequences]:
    """Cut each line into sequences, and hold out the last of each domain's."""
    training, held_out = [], []
    for domain, (name, text) in enumerate(texts):
        rows = [
            [domain, *line[start : start + CONTEXT], *[PADDING] * (start + CONTEXT - len(line))]
            for line in map(bytes.strip, text.splitlines())
            for start in range(0, len(line), CONTEXT)
        ]
        if len(rows) < MIN_SEQUENCES:
            raise ValueError(f"{name} gives {len(rows)} sequences, and {MIN_SEQUENCES} are needed")
        cut = int(len(rows) * HELD_OUT_SHARE)
        training += rows[:-cut]
        held_out += rows[-cut:]
    tables = (torch.tensor(rows, device=device) for rows in (training, held_out))
    return [Sequences(table[:, 1:], table[:, 0]) for table in tables]


def report(title: str, names: list[str], weights: Tensor, losses: Tensor) -> None:
    width = max(map(len, [title, *names])) + 2
    print(f"\n{title:<{width}}  weight  held-out loss")
    for name, weight, loss in zip(names, weights.tolist(), losses.tolist(), strict=True):
        print(f"{'  ' + name:<{width}}  {weight:6.3f}  {loss:13.3f}")


def main(command_line: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "files", nargs="*", type=Path, help=f"text files; {MAX_BYTES:,} bytes of each are read"
    )
    parser.add_argument("--steps", type=int, default=300, help="for each of the three models")
    parser.add_argument("--batch-size", type=int, default=24)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args(command_line)
    if min(options.steps, options.batch_size) < 1:
        parser.error("--steps and --batch-size must be at least 1")
    try:
        texts = list(map(read_text, options.files)) or built_in_texts(options.seed)
        training, held_out = split(texts, options.device)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    names, size = [name for name, _ in texts], len(texts)

    def run(title: str, criterion: robustops.GroupDROLoss) -> LanguageModel:
        model = train(criterion, training, options.steps, options.batch_size, options.seed)
        report(title, names, criterion.group_weights, domain_losses(model, held_out, size))
        return model

    reference = run("Equal weights", robustops.GroupDROLoss(size, step_size=0.0))
    run("Group DRO", robustops.GroupDROLoss(size, step_size=0.1))
    excess = robustops.GroupDROLoss(
        size,
        step_size=0.1,
        reference_loss=domain_losses(reference, training, size),
        smoothing=0.01,
    )
    run("Group DRO on the excess loss", excess)


if __name__ == "__main__":
    main()
