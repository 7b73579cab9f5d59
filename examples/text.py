"""What the text recipes share: folds, a frozen encoder's states, and training on row numbers."""

import argparse
import copy
import itertools
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd
import torch
from torch import Tensor, nn
from torch.utils.data import RandomSampler
from transformers import PreTrainedTokenizerBase

import robustops

# The numbers of the training, validation and test rows.
Fold = tuple[Tensor, Tensor, Tensor]


def parse(
    parser: argparse.ArgumentParser, batch_size: int, paper: dict[str, Any]
) -> argparse.Namespace:
    """Add the shared options. `--paper` replaces defaults, so an option given still holds."""
    parser.add_argument("--batch-size", type=int, default=batch_size)
    parser.add_argument("--precision", choices=("float32", "bfloat16"), default="float32")
    parser.add_argument("--paper", action="store_true", help=f"for a GPU: {paper}")
    if parser.parse_args().paper:
        parser.set_defaults(**paper)
    args = parser.parse_args()
    args.device = torch.device(args.device or ("cuda" if torch.cuda.is_available() else "cpu"))
    args.precision = getattr(torch, args.precision)
    return args


def autocast(args: argparse.Namespace) -> torch.autocast:
    return torch.autocast(args.device.type, torch.bfloat16, args.precision == torch.bfloat16)


def folds(units: pd.Series, seed: int, shares: tuple[int, int, int] = (3, 1, 1)) -> Iterator[Fold]:
    """Deal the units into parts, and rotate which of them train, validate and test.

    A unit's rows, such as a premise's pairs, stay together. With one test part, the folds test
    each row once.
    """
    ids, names = pd.factorize(units)
    parts = sum(shares)
    if len(names) < parts:
        raise ValueError(f"{parts} parts need {parts} values of {units.name}, got {len(names)}")
    dealt = torch.randperm(len(names), generator=torch.Generator().manual_seed(seed))[ids]
    roles = torch.arange(3).repeat_interleave(torch.tensor(shares))
    for turn in range(parts):
        role = roles[(dealt + turn) % parts]
        train, validation, test = (torch.where(role == each)[0] for each in range(3))
        yield train, validation, test


def pad(tokenizer: PreTrainedTokenizerBase, tokens: Any, rows: Tensor) -> dict[str, Tensor]:
    """These rows of a tokenizer's output, padded to the longest."""
    numbers = rows.tolist()
    chosen = {key: [tokens[key][row] for row in numbers] for key in tokenizer.model_input_names}
    return dict(tokenizer.pad(chosen, padding_side="right", return_tensors="pt"))


@torch.no_grad()
def frozen_states(
    encoder: nn.Module, tokenizer: PreTrainedTokenizerBase, tokens: Any, args: argparse.Namespace
) -> list[Tensor]:
    """Each row's (length, width) output, so that all the runs share one pass of the encoder."""
    encoder.to(args.device).eval()
    lengths, states = torch.tensor([len(ids) for ids in tokens["input_ids"]]), {}
    with autocast(args):
        for rows in lengths.argsort().split(32):  # Rows of like length need little padding.
            inputs = {key: ids.to(args.device) for key, ids in pad(tokenizer, tokens, rows).items()}
            outputs = encoder(**inputs).last_hidden_state.float().cpu()
            for row, output in zip(rows.tolist(), outputs, strict=True):
                states[row] = output[: lengths[row]]
    return [states[row] for row in range(len(lengths))]


@dataclass
class Method:
    name: str
    build: Callable[[], Sequence[nn.Module]]  # Makes the model, and then any biased models.
    criterion: nn.Module
    balance: Tensor | None = None  # Every row's group, to draw the groups equally often.


@dataclass
class Study:
    """The data, the budget and the grid, which all the methods of a comparison share."""

    args: argparse.Namespace
    batch: Callable[[Tensor], robustops.Batch]  # From row numbers; its input holds keywords.
    select_by: Any = "accuracy"

    def tune(
        self,
        method: Method,
        seed: int,
        train: Tensor,
        validation: Tensor,
        l2s: Sequence[float] = (0.0,),
    ) -> nn.Module:
        """The model that validates best, of ten checkpoints at each point of the grid."""

        def trial(learning_rate: float, l2: float) -> tuple[float, str, nn.Module]:
            model, history = self.fit(method, seed, train, learning_rate, l2, validation)
            score = max(getattr(each, self.select_by) for each in history.validations)
            return score, f"learning rate {learning_rate}, L2 {l2}", model

        grid = itertools.product(self.args.learning_rates, l2s)
        score, setting, model = max(itertools.starmap(trial, grid), key=lambda each: each[0])
        print(f"seed {seed}, {method.name}: {setting} validates at {score:.1%}", file=sys.stderr)
        return model

    def fit(
        self,
        method: Method,
        seed: int,
        train: Tensor,
        learning_rate: float,
        l2: float = 0.0,
        validation: Tensor | None = None,
    ) -> tuple[nn.Module, robustops.History]:
        """Train new models by Adam, with a learning rate that falls to zero."""
        steps, batch_size = self.args.steps, self.args.batch_size
        torch.manual_seed(seed)
        # Drawn before the models are made, so that ERM and GGD see the same batches.
        order = list(
            RandomSampler(range(len(train)), num_samples=steps * batch_size)
            if method.balance is None
            else robustops.BalancedSampler(method.balance[train], steps * batch_size, seed=seed)
        )
        model, *biased = models = nn.ModuleList(method.build()).to(self.args.device).train()
        optimizer = torch.optim.Adam(
            models.parameters(), learning_rate, weight_decay=l2, fused=True
        )
        selection = {"val_every": math.ceil(steps / 10), "select_by": self.select_by}
        trainer = robustops.Trainer(
            model,
            optimizer,
            copy.deepcopy(method.criterion),  # Its state belongs to one run.
            biased_models=biased,
            scheduler=torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, steps),
            unpack=self.batch if biased else lambda rows: self.batch(rows)[:3],
            device=self.args.device,
            precision=self.args.precision,
            max_grad_norm=1.0,
            progress=self.args.paper,
            **({} if validation is None else selection),
        )
        held = None if validation is None else validation.split(batch_size)
        return model, trainer.fit(train[order].split(batch_size), held, steps=steps)

    @torch.no_grad()
    def predict(self, model: nn.Module, rows: Tensor) -> Tensor:
        model.eval()
        logits = []
        with autocast(self.args):
            for some in rows.split(self.args.batch_size):
                inputs = self.batch(some).input
                output = model(**{key: each.to(self.args.device) for key, each in inputs.items()})
                logits.append(getattr(output, "logits", output).float().cpu())
        return torch.cat(logits)
