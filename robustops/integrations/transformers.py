"""Group DRO in the Trainer of Hugging Face Transformers."""

from collections.abc import Generator, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import Trainer, TrainerCallback
from transformers.trainer_utils import get_last_checkpoint

from robustops.integrations.transformers_batches import EXAMPLE_KEY, GroupCollator, read_labels
from robustops.integrations.transformers_models import predicts_next_token, router_loss
from robustops.losses.group_dro import GroupCriterion
from robustops.ops.cross_entropy import cross_entropy
from robustops.training.checkpoint import CheckpointError
from robustops.training.groups import Names, as_names
from robustops.training.metrics import GroupMetrics
from robustops.training.results import Evaluation
from robustops.training.trees import map_leaves, snapshot

__all__ = ["GroupDROTrainer"]

CRITERION_FILE = "criterion.safetensors"


class GroupDROTrainer(Trainer):
    """A `transformers.Trainer` whose loss is Group DRO (Sagawa et al., arXiv 1911.08731).

    A step over any number of micro-batches and ranks equals the unsplit step, with `lagged=True`
    if `gradient_accumulation_steps` is above 1. A group's loss is the mean over its labelled
    examples or tokens. Checkpoints hold the criterion's state, logs its weights, and evaluation
    reports the plain cross-entropy with each group's loss and accuracy.

    Args:
        *arguments, **keywords: Those of `transformers.Trainer`.
        criterion: A `GroupDROLoss` or a `GroupCVaRLoss`.
        group_column: The column with each example's group id or name, or with an id for each
            token. It is kept in spite of `remove_unused_columns`, and never reaches the model.
        group_names: The groups' names in the order of their ids, for the column and the logs.
        shift_labels: Whether position t predicts label t + 1. By default as in the model's own
            loss: true for causal language models only.

    Example:
        >>> trainer = GroupDROTrainer(
        ...     model, args, train_dataset=dataset, criterion=GroupDROLoss(2)
        ... )  # doctest: +SKIP
    """

    # Each micro-batch returns its share of the step, which Trainer must not divide again.
    loss_is_scaled_for_ga = True

    def __init__(
        self,
        *arguments: Any,
        criterion: GroupCriterion,
        group_column: str = "group",
        group_names: Names | None = None,
        shift_labels: bool | None = None,
        **keywords: Any,
    ) -> None:
        if not isinstance(criterion, GroupCriterion):
            raise TypeError(
                f"criterion must be a GroupDROLoss or GroupCVaRLoss, not {type(criterion).__name__}"
            )
        size = criterion.num_groups
        names = as_names(range(size) if group_names is None else group_names)
        if not len(names) == len(set(names)) == size:
            raise ValueError(f"group_names must be {size} distinct names, got {names}")
        super().__init__(*arguments, **keywords)
        if self.compute_loss_func is not None or self.args.label_smoothing_factor:
            raise ValueError(
                "the criterion is the loss: leave out compute_loss_func and "
                "label_smoothing_factor, and give the criterion any label_smoothing"
            )
        if (layout := self.accelerator.parallelism_config) and layout.non_data_parallel_size > 1:
            raise ValueError("GroupDROTrainer cannot run with tensor or sequence parallelism")
        # These engines average and scale gradients in their own ways, which a step's shares and
        # the undoing of skipped steps depend on.
        if (
            self.is_fsdp_enabled
            or self.is_deepspeed_enabled
            or self.is_distributed_loading_by_transformers
            or self.accelerator.distributed_type in ("MEGATRON_LM", "XLA")
        ):
            raise ValueError(
                "GroupDROTrainer runs in one process or under DDP, not with FSDP, DeepSpeed, "
                "Megatron-LM or XLA; robustops.Trainer runs Group DRO under FSDP2"
            )
        self.criterion, self.group_column, self.group_names = criterion, group_column, names
        self.shift_labels = (
            predicts_next_token(self.model) if shift_labels is None else shift_labels
        )
        # Trainer would look for them among the model's arguments, which need not hold the labels.
        self.label_names = self.args.label_names or ["labels"]
        self.data_collator: Any = GroupCollator(self.data_collator, group_column, names)
        self.add_callback(_UndoSkippedSteps(criterion, self.accelerator))
        self._first_state = snapshot(criterion.state_dict())
        self._window: Generator[None] | None = None
        self._metrics: GroupMetrics | None = None

    def train(self, resume_from_checkpoint: Any = None, *arguments: Any, **keywords: Any) -> Any:
        folder = resume_from_checkpoint
        if folder is True:
            folder = get_last_checkpoint(self.args.output_dir)
        if folder:
            self._load_criterion(Path(folder) / CRITERION_FILE)
        elif self.model_init is not None:
            # Each run then has a new model, as in a hyperparameter search.
            self.criterion.load_state_dict(self._first_state)
        self.criterion.train()
        try:
            return super().train(resume_from_checkpoint or None, *arguments, **keywords)
        finally:
            self._abandon_window()

    def get_batch_samples(self, epoch_iterator: Iterator, num_batches: int, device: Any) -> Any:
        batches, num_items = super().get_batch_samples(epoch_iterator, num_batches, device)
        self._abandon_window()
        if batches and self.args.gradient_accumulation_steps > 1:
            self._window = self._accumulate(batches)
            next(self._window)
        return batches, num_items

    def training_step(self, *arguments: Any, **keywords: Any) -> Tensor:
        loss = super().training_step(*arguments, **keywords)
        if self._window is not None:
            next(self._window, None)
        return loss

    def compute_loss(
        self,
        model: nn.Module,
        inputs: dict[str, Any],
        return_outputs: bool = False,
        num_items_in_batch: Any = None,
    ) -> Any:
        target, group = self._labels(inputs, needs_group=model.training)
        outputs = model(**self._model_inputs(inputs))
        if not isinstance(outputs, Mapping) or "logits" not in outputs:
            raise TypeError("the model must return a ModelOutput or a dict with 'logits'")
        logits = outputs["logits"]
        if logits.ndim == 3:
            logits = logits.transpose(1, 2)
        elif target.shape[1:] == (1,):
            target = target.squeeze(1)
        if model.training:
            loss = self.criterion(logits, target, group)
            if (balance := router_loss(self.model, outputs)) is not None:
                loss = loss + balance / self.current_gradient_accumulation_steps
        else:
            ignore_index = self.criterion.ignore_index
            loss = cross_entropy(logits, target, ignore_index=ignore_index)
            if self._metrics is not None:
                repeats = self._repeated_examples(inputs, target)
                self._metrics.update(logits, target.masked_fill(repeats, ignore_index), group)
        return (loss, outputs) if return_outputs else loss

    def prediction_step(self, model: Any, inputs: Any, *arguments: Any, **keywords: Any) -> Any:
        if inputs.get("labels") is None:
            # Trainer then calls the model itself, and not compute_loss.
            inputs = self._model_inputs(inputs)
        return super().prediction_step(model, inputs, *arguments, **keywords)

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        metrics = self._metrics = GroupMetrics(
            group_names=self.group_names, ignore_index=self.criterion.ignore_index
        )
        try:
            output: Any = super().evaluation_loop(
                dataloader, description, prediction_loss_only, ignore_keys, metric_key_prefix
            )
        finally:
            self._metrics = None
        with suppress(ValueError):  # There is no row to score in data without labels.
            result = metrics.compute()
            # Trainer's figure is a mean of the batches' means, which depends on the batch size.
            output.metrics[f"{metric_key_prefix}_loss"] = result.loss
            for name, value in _figures(result).items():
                output.metrics.setdefault(f"{metric_key_prefix}_{name}", value)
        return output

    def log(self, logs: dict[str, float], *arguments: Any, **keywords: Any) -> None:
        if "loss" in logs:
            weights = zip(self.group_names, self.criterion.group_weights.tolist(), strict=True)
            logs.update({f"group_weight/{name}": weight for name, weight in weights})
        super().log(logs, *arguments, **keywords)

    def save_model(self, output_dir: str | None = None, *arguments: Any, **keywords: Any) -> None:
        # First, so that a checkpoint that has the model has this too.
        if self.args.should_save:
            folder = Path(output_dir or str(self.args.output_dir))
            folder.mkdir(parents=True, exist_ok=True)
            save_file(self.criterion.state_dict(), folder / CRITERION_FILE)
        super().save_model(output_dir, *arguments, **keywords)

    def _load_criterion(self, path: Path) -> None:
        try:
            self.criterion.load_state_dict(load_file(path))
        except (OSError, RuntimeError, SafetensorError) as error:
            raise CheckpointError(f"cannot resume the criterion from {path}: {error}") from error

    def _set_signature_columns_if_needed(self) -> None:
        super()._set_signature_columns_if_needed()
        columns: Any = self._signature_columns
        if self.group_column not in columns:
            columns.append(self.group_column)

    def _accumulate(self, batches: list[Any]) -> Generator[None]:
        """Holds the criterion's context open across Trainer's calls, one for each micro-batch."""
        labels = [self._labels(batch, needs_group=True) for batch in batches]
        with self.criterion.accumulate(*zip(*labels, strict=True)):
            for _ in batches:
                yield

    def _abandon_window(self) -> None:
        """A step that an error or a callback cut short leaves the criterion as it was."""
        if self._window is not None:
            self._window.close()
            self._window = None

    def _labels(self, batch: Mapping[str, Any], needs_group: bool) -> tuple[Tensor, Any]:
        if needs_group and self.group_column not in batch:
            raise ValueError(
                f"the training data has no {self.group_column!r} column; name the one that holds "
                "the groups with group_column="
            )
        labels = read_labels(
            batch, self.group_column, self.shift_labels, self.criterion.ignore_index
        )
        return map_leaves(lambda ids: ids if ids is None else ids.to(self.args.device), labels)

    def _model_inputs(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        """Given labels, a model would compute its own loss, on a float32 copy of the logits."""
        # With skip_logits, Trainer asks Liger's models for that loss alone.
        withheld = {self.group_column, EXAMPLE_KEY, "labels", "shift_labels", "skip_logits"}
        if getattr(getattr(self.model, "config", None), "is_encoder_decoder", False):
            withheld.remove("labels")  # The decoder's input is made from them.
        return {key: value for key, value in batch.items() if key not in withheld}

    def _repeated_examples(self, batch: Mapping[str, Any], target: Tensor) -> Tensor:
        """Marks the examples that Accelerate repeats to fill every rank's last batch."""
        state = self.accelerator.gradient_state
        if not state.end_of_dataloader or state.remainder <= 0:
            return target.new_zeros((), dtype=torch.bool)
        if EXAMPLE_KEY in batch:
            example = batch[EXAMPLE_KEY]
            size = example[0, -1] + 1
        else:
            size = len(target)
            example = torch.arange(size, device=target.device).view(-1, *[1] * (target.ndim - 1))
        return self.accelerator.process_index * size + example >= state.remainder


class _UndoSkippedSteps(TrainerCallback):
    """Takes back the criterion's step when float16 gradients overflow and the model's is lost."""

    def __init__(self, criterion: nn.Module, accelerator: Any) -> None:
        self._criterion, self._accelerator = criterion, accelerator

    def on_step_begin(self, *arguments: Any, **keywords: Any) -> None:
        if scaler := self._accelerator.scaler:
            self._scale, self._state = scaler.get_scale(), snapshot(self._criterion.state_dict())

    def on_optimizer_step(self, *arguments: Any, **keywords: Any) -> None:
        # Accelerate's optimizer_step_was_skipped misses the skips of a fused optimiser.
        if (scaler := self._accelerator.scaler) and scaler.get_scale() < self._scale:
            self._criterion.load_state_dict(self._state)


def _figures(result: Evaluation) -> dict[str, float]:
    figures = {"accuracy": result.accuracy}
    if result.group_names:
        figures["worst_group_loss"] = result.worst_group_loss
        figures["worst_group_accuracy"] = result.worst_group_accuracy
    for group in result.group_counts.nonzero().flatten().tolist():
        # Trainer takes a metric whose name ends in "loss" as one to minimise.
        figures[f"group_{result.group_names[group]}_loss"] = result.group_loss[group].item()
        figures[f"group_{result.group_names[group]}_accuracy"] = result.group_accuracy[group].item()
    return figures
