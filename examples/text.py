"""What the text recipes share: folds, a frozen encoder's states, and training on row numbers."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import pandas as pd
import torch
from common import best_on_grid
from settings import Setting, autocast, measure
from torch import Tensor, nn
from torch.utils.data import RandomSampler
from transformers import PreTrainedTokenizerBase

import robustops

# The numbers of the training, validation and test rows.
Fold = tuple[Tensor, Tensor, Tensor]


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
    encoder: nn.Module, tokenizer: PreTrainedTokenizerBase, tokens: Any, setting: Setting
) -> list[Tensor]:
    """Each row's (length, width) output, so that all the runs share one pass of the encoder."""
    encoder.to(setting.device).eval()
    lengths, states = torch.tensor([len(ids) for ids in tokens["input_ids"]]), {}
    with autocast(setting):
        for rows in lengths.argsort().split(32):  # Rows of like length need little padding.
            inputs = {
                key: ids.to(setting.device) for key, ids in pad(tokenizer, tokens, rows).items()
            }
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
    """The data and the budget, which all the methods of a comparison share."""

    setting: Setting
    batch: Callable[[Tensor], robustops.Batch]  # From row numbers; its input holds keywords.
    select_by: Any = "accuracy"
    loss: Any = None  # How `evaluate` scores; classification by default.

    def tune(
        self, method: Method, seed: int, train: Tensor, validation: Tensor, **grid: Sequence[float]
    ) -> nn.Module:
        """The model that validates best, of ten checkpoints at each point of the grid."""
        return best_on_grid(
            f"seed {seed}, {method.name}",
            partial(self.fit, method, seed, train, validation=validation),
            lambda model: getattr(self.evaluate(model, validation), self.select_by),
            **grid,
        )

    def fit(
        self,
        method: Method,
        seed: int,
        train: Tensor,
        learning_rate: float,
        l2: float = 0.0,
        validation: Tensor | None = None,
    ) -> nn.Module:
        """Train new models by Adam, with a learning rate that falls to zero."""
        steps, batch_size = self.setting.steps, self.setting.batch_size
        torch.manual_seed(seed)
        # Drawn before the models are made, so that ERM and GGD see the same batches.
        order = list(
            RandomSampler(range(len(train)), num_samples=steps * batch_size)
            if method.balance is None
            else robustops.BalancedSampler(method.balance[train], steps * batch_size, seed=seed)
        )
        model, *biased = models = nn.ModuleList(method.build()).to(self.setting.device).train()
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
            device=self.setting.device,
            precision=self.setting.precision,
            max_grad_norm=1.0,
            val_loss=self.loss,
            progress=self.setting.paper,
            **({} if validation is None else selection),
        )
        held = None if validation is None else validation.split(batch_size)
        trainer.fit(train[order].split(batch_size), held, steps=steps)
        return model

    def evaluate(self, model: nn.Module, rows: Tensor) -> robustops.Evaluation:
        batches = rows.split(self.setting.batch_size)
        return measure(self.setting, model, batches, unpack=self.batch, loss=self.loss)

    @torch.no_grad()
    def predict(self, model: nn.Module, rows: Tensor) -> Tensor:
        model.eval()
        logits = []
        with autocast(self.setting):
            for some in rows.split(self.setting.batch_size):
                inputs = self.batch(some).input
                output = model(
                    **{key: each.to(self.setting.device) for key, each in inputs.items()}
                )
                logits.append(getattr(output, "logits", output).float().cpu())
        return torch.cat(logits)
