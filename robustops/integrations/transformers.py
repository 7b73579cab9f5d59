"""Group DRO in the Trainer of Hugging Face Transformers."""

import os
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, override

import torch
from accelerate.utils import convert_to_fp32
from torch import Tensor, nn
from transformers import Trainer, TrainerCallback, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint

from robustops.checkpoint.file import claimed
from robustops.data.groups import Groups, Names
from robustops.data.sampling import BalancedSampler
from robustops.evaluation.metrics import GroupMetrics
from robustops.evaluation.results import Evaluation
from robustops.evaluation.scoring import score_rows
from robustops.integrations.transformers_batches import (
    EXAMPLE_KEY,
    GroupCollator,
    classes_first,
    labels_of,
    read_labels,
)
from robustops.integrations.transformers_checkpoints import (
    CRITERION_FILE,
    load_criterion,
    save_criterion,
)
from robustops.integrations.transformers_groups import GroupNames
from robustops.integrations.transformers_models import logits_of, without_float32_copy
from robustops.integrations.transformers_modes import KeepBatchNormFrozen
from robustops.integrations.transformers_own_loss import LossProbe, OwnLoss
from robustops.integrations.transformers_steps import SkipNonFiniteSteps
from robustops.losses.group_dro import GroupCriterion
from robustops.losses.row_functions import unreduced
from robustops.support.trees import map_leaves, snapshot

__all__ = ["GroupDROTrainer"]


class GroupDROTrainer(Trainer):
    """A `transformers.Trainer` whose loss is Group DRO (Sagawa et al., arXiv 1911.08731).

    A step over any number of micro-batches and ranks equals the unsplit step, with `lagged=True`
    if `gradient_accumulation_steps` is above 1. A group's loss is the mean over its labelled
    examples or tokens. The criterion replaces the main term of the model's own loss, and any
    further terms are kept. Checkpoints hold the criterion's state, logs its weights, and
    evaluation reports the plain loss with each group's loss and accuracy.

    Args:
        model, args, data_collator, train_dataset, eval_dataset, processing_class, model_init,
            compute_metrics, callbacks, optimizers, optimizer_cls_and_kwargs,
            preprocess_logits_for_metrics: As in `transformers.Trainer`.
        compute_loss_func: Refused, since the criterion is the loss.
        criterion: A `GroupDROLoss` or a `GroupCVaRLoss`. Its `loss` says what the task is.
        group_column: The column with each example's group id or name, or with an id for each
            token. It is kept in spite of `remove_unused_columns`, and never reaches the model.
        group_names: The groups' names in the order of their ids, or the result of `make_groups`.
            By default those of the column's `ClassLabel`, or else the ids.
        shift_labels: Whether position t predicts label t + 1. By default as in the model's own
            loss, which is examined on the first batch.
        ignore_model_loss: Train on the criterion and the routers' losses alone, whatever else
            the model's own loss holds.

    Example:
        >>> trainer = GroupDROTrainer(
        ...     model, args, train_dataset=dataset, criterion=GroupDROLoss(2)
        ... )  # doctest: +SKIP
    """

    model: Any

    def __init__(
        self,
        model: nn.Module | None = None,
        args: TrainingArguments | None = None,
        data_collator: Callable | None = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        model_init: Callable | None = None,
        compute_loss_func: None = None,
        compute_metrics: Callable | None = None,
        callbacks: list[TrainerCallback] | None = None,
        optimizers: tuple[Any, Any] = (None, None),
        optimizer_cls_and_kwargs: tuple[type[torch.optim.Optimizer], dict[str, Any]] | None = None,
        preprocess_logits_for_metrics: Callable[[Tensor, Tensor], Tensor] | None = None,
        *,
        criterion: GroupCriterion,
        group_column: str = "group",
        group_names: Names | Groups | None = None,
        shift_labels: bool | None = None,
        ignore_model_loss: bool = False,
    ) -> None:
        if not isinstance(criterion, GroupCriterion):
            raise TypeError(
                f"criterion must be a GroupDROLoss or GroupCVaRLoss, not {type(criterion).__name__}"
            )
        self._groups = GroupNames(
            group_names,
            criterion.num_groups,
            group_column,
            eval_dataset if train_dataset is None else train_dataset,
            is_order_free=_treats_groups_alike(criterion),
        )
        super().__init__(
            model=model,
            args=args,
            data_collator=data_collator,
            train_dataset=train_dataset,
            eval_dataset=eval_dataset,
            processing_class=processing_class,
            model_init=model_init,
            compute_loss_func=compute_loss_func,
            compute_metrics=compute_metrics,
            callbacks=callbacks,
            optimizers=optimizers,
            optimizer_cls_and_kwargs=optimizer_cls_and_kwargs,
            preprocess_logits_for_metrics=preprocess_logits_for_metrics,
        )
        self._refuse_what_cannot_run()
        self.criterion, self.group_column = criterion, group_column
        self.group_names = self._groups.names[: criterion.num_groups]
        self.shift_labels, self.ignore_model_loss = shift_labels, ignore_model_loss
        # Trainer would look for them among the model's arguments, which need not hold the labels.
        self.label_names = self.args.label_names or ["labels"]
        self.data_collator: Any = GroupCollator(
            self.data_collator, self._groups.reader(train_dataset, is_training=True)
        )
        self.add_callback(SkipNonFiniteSteps(criterion, self.accelerator))
        self._first_state = snapshot(criterion.state_dict())
        self._window: Generator[None] | None = None
        self._micro_batches = 1
        self._metrics: GroupMetrics | None = None
        # By whether the model was training, since a term may be added only then.
        self._own_losses: dict[bool, OwnLoss] = {}
        self._frozen = KeepBatchNormFrozen()
        self.add_callback(self._frozen)

    @override
    def train(
        self,
        resume_from_checkpoint: Any = None,
        trial: Any = None,
        ignore_keys_for_eval: list[str] | None = None,
    ) -> Any:
        folder = resume_from_checkpoint
        if folder is True:
            folder = get_last_checkpoint(self.args.output_dir)
        if folder:
            folder = os.path.expanduser(folder)
            resume_from_checkpoint = folder
            load_criterion(self.criterion, self.group_names, Path(folder) / CRITERION_FILE)
        elif self.model_init is not None:
            # Each run then has a new model, as in a hyperparameter search.
            self.criterion.load_state_dict(self._first_state)
        self.criterion.train()
        self._own_losses.clear()
        with ExitStack() as on_exit:
            # Each trial of a search has a folder of its own.
            if self.args.save_strategy != "no" and trial is None:
                on_exit.enter_context(
                    claimed(Path(str(self.args.output_dir), "checkpoint-N").resolve())
                )
            on_exit.callback(self._frozen.release)
            on_exit.callback(self._abandon_window)
            return super().train(resume_from_checkpoint or None, trial, ignore_keys_for_eval)

    @override
    def get_batch_samples(self, epoch_iterator: Iterator, num_batches: int, device: Any) -> Any:
        batches, num_items = super().get_batch_samples(epoch_iterator, num_batches, device)
        self._abandon_window()
        self._micro_batches = len(batches)
        if batches and self.args.gradient_accumulation_steps > 1:
            self._window = self._accumulate(batches)
            next(self._window)
        return batches, num_items

    @override
    def training_step(self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None) -> Any:
        # Each micro-batch returns its share of the step, which Trainer would divide by this.
        self.current_gradient_accumulation_steps = 1
        loss = super().training_step(model, inputs, num_items_in_batch)
        if self._window is not None:
            next(self._window, None)
        return loss

    @override
    def compute_loss(
        self,
        model: nn.Module,
        inputs: dict[str, Any],
        return_outputs: bool = False,
        num_items_in_batch: Any = None,
    ) -> Any:
        target, group = self._labels(inputs, model.training)
        own_loss = self._own_loss(inputs, model.training)
        labels = {"labels": self._model_labels(inputs)} if own_loss.takes_labels else {}
        with without_float32_copy(self.model):
            outputs = model(**self._model_inputs(inputs), **labels)
        logits = classes_first(logits_of(outputs))
        if logits.ndim == 2 and logits.shape[1] > 1 and target.shape[1:] == (1,):
            target = target.squeeze(1)
        if model.training:
            loss = self.criterion(logits, target, group)
            terms = own_loss.further_terms(self.model, outputs, labels.get("labels"))
            if terms is not None:
                loss = loss + terms / self._micro_batches
        else:
            loss = self._score(inputs, logits, target, group)
        return (loss, outputs) if return_outputs else loss

    @override
    def prediction_step(
        self,
        model: nn.Module,
        inputs: Any,
        prediction_loss_only: bool,
        ignore_keys: list[str] | None = None,
    ) -> Any:
        if inputs.get("labels") is None:
            # Trainer then calls the model itself, and not compute_loss.
            inputs = self._model_inputs(inputs)
        results = super().prediction_step(model, inputs, prediction_loss_only, ignore_keys)
        return convert_to_fp32(results) if self.accelerator.native_amp else results

    @override
    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        self._frozen.note_modes(self.model)
        metrics = GroupMetrics(loss=self.criterion.loss, ignore_index=self.criterion.ignore_index)
        self._metrics = metrics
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
            for name, value in _figures(result, self._groups).items():
                output.metrics.setdefault(f"{metric_key_prefix}_{name}", value)
        return output

    @override
    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs:
            weights = zip(self.group_names, self.criterion.group_weights.tolist(), strict=True)
            logs.update({f"group_weight/{name}": weight for name, weight in weights})
        super().log(logs, start_time)

    @override
    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        folder = os.path.expanduser(output_dir or str(self.args.output_dir))
        # First, so that a checkpoint that has the model has this too.
        if self.args.should_save:
            save_criterion(self.criterion, self.group_names, Path(folder) / CRITERION_FILE)
        super().save_model(folder, _internal_call)

    @override
    def _set_signature_columns_if_needed(self) -> None:
        super()._set_signature_columns_if_needed()
        columns: Any = self._signature_columns
        if self.group_column not in columns:
            columns.append(self.group_column)

    @override
    def _get_dataloader(
        self,
        dataset: Any,
        description: str,
        batch_size: int,
        sampler_fn: Callable | None = None,
        is_training: bool = False,
        dataloader_key: str | None = None,
    ) -> Any:
        def make_sampler(dataset: Any) -> Any:
            sampler = sampler_fn and sampler_fn(dataset)
            # Accelerate deals the batches out to the ranks, whatever the sampler has done.
            return sampler.unsharded() if isinstance(sampler, BalancedSampler) else sampler

        # Each data set may number its groups in its own way.
        collator = self.data_collator
        self.data_collator = GroupCollator(collator, self._groups.reader(dataset, is_training))
        try:
            return super()._get_dataloader(
                dataset, description, batch_size, make_sampler, is_training, dataloader_key
            )
        finally:
            self.data_collator = collator

    def _refuse_what_cannot_run(self) -> None:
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
            or getattr(self.model, "is_distributed_loading_by_transformers", False)
            or self.accelerator.distributed_type in ("MEGATRON_LM", "XLA")
        ):
            raise ValueError(
                "GroupDROTrainer runs in one process or under DDP, not with FSDP, DeepSpeed, "
                "Megatron-LM or XLA; robustops.Trainer runs Group DRO under FSDP2"
            )

    def _accumulate(self, batches: list[Any]) -> Generator[None]:
        """Holds the criterion's context open across Trainer's calls, one for each micro-batch."""
        labels = [self._labels(batch, is_training=True) for batch in batches]
        with self.criterion.accumulate(*zip(*labels, strict=True)):
            for _ in batches:
                yield

    def _abandon_window(self) -> None:
        """A step that an error or a callback cut short leaves the criterion as it was."""
        if self._window is not None:
            self._window.close()
            self._window = None

    def _own_loss(self, batch: Mapping[str, Any], is_training: bool) -> OwnLoss:
        is_training = is_training or True in self._own_losses
        if is_training not in self._own_losses:
            self.model.train(is_training)
            probe = LossProbe(
                self.model,
                self._model_ignore_index(),
                self.shift_labels,
                keeps_terms=is_training and not self.ignore_model_loss,
            )
            batch = self._prepare_inputs(dict(batch))
            with without_float32_copy(self.model):
                found = probe.run(self._model_inputs(batch), self._model_labels(batch))
            self._own_losses[is_training] = found
        return self._own_losses[is_training]

    def _labels(self, batch: Mapping[str, Any], is_training: bool) -> tuple[Tensor, Any]:
        if is_training and self.group_column not in batch:
            raise ValueError(
                f"the training data has no {self.group_column!r} column; name the one that holds "
                "the groups with group_column="
            )
        if labels_of(batch).is_floating_point() and self.criterion.loss == "softmax":
            raise TypeError(
                f"labels must be class or token ids, not {labels_of(batch).dtype}: give the "
                'criterion loss="sigmoid" for yes-or-no labels, or loss="squared" for a regression'
            )
        alignment = self._own_loss(batch, is_training).alignment
        labels = read_labels(batch, self.group_column, alignment, self.criterion.ignore_index)
        return map_leaves(lambda ids: ids if ids is None else ids.to(self.args.device), labels)

    def _model_inputs(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        """Given labels, a model would compute its own loss, on a float32 copy of the logits."""
        # With skip_logits, Trainer asks Liger's models for that loss alone.
        withheld = {self.group_column, EXAMPLE_KEY, "labels", "shift_labels", "skip_logits"}
        return {key: value for key, value in batch.items() if key not in withheld}

    def _model_labels(self, batch: Mapping[str, Any]) -> Tensor:
        labels = labels_of(batch)
        if labels.is_floating_point():
            return labels
        if self.criterion.loss in ("sigmoid", "squared"):
            return labels.float()
        is_ignored = labels == self.criterion.ignore_index
        return labels.long().masked_fill(is_ignored, self._model_ignore_index())

    def _model_ignore_index(self) -> int:
        config = type(getattr(self.model, "config", None))
        return (
            -100
            if config.__module__.startswith("transformers.models.")
            else self.criterion.ignore_index
        )

    def _score(
        self, batch: Mapping[str, Any], logits: Tensor, target: Tensor, group: Tensor | None
    ) -> Tensor:
        """Adds an evaluation batch to the metrics, and returns its plain mean loss."""
        if self._metrics is not None and (fresh := self._fresh_rows(batch, target)) is not None:
            self._metrics.update(
                logits[fresh], target[fresh], None if group is None else group[fresh]
            )
        loss = (
            unreduced(self.criterion.loss) if callable(self.criterion.loss) else self.criterion.loss
        )
        rows = score_rows(logits, target, loss, self.criterion.ignore_index)
        return (rows.loss if rows.counted is None else rows.loss[rows.counted]).mean()

    def _fresh_rows(self, batch: Mapping[str, Any], target: Tensor) -> Any:
        """An index that drops the examples that Accelerate repeats to fill the last batches.

        None if no other is left.
        """
        state = self.accelerator.gradient_state
        if not state.end_of_dataloader or state.remainder <= 0:
            return ...
        example = batch.get(EXAMPLE_KEY)
        size = len(target) if example is None else int(example[0, -1]) + 1
        if (kept := state.remainder - self.accelerator.process_index * size) <= 0:
            return None
        if example is None:
            return slice(kept)
        return ..., slice(target.shape[-1] - int((example >= kept).sum()))


def _treats_groups_alike(criterion: GroupCriterion) -> bool:
    settings = criterion.settings()
    names = ("group_counts", "adjustment", "reference_loss")
    return all(len(settings[name].unique()) == 1 for name in names)


def _figures(result: Evaluation, names: GroupNames) -> dict[str, float]:
    figures = {"accuracy": result.accuracy}
    if result.group_names:
        figures["worst_group_loss"] = result.worst_group_loss
        figures["worst_group_accuracy"] = result.worst_group_accuracy
    for group in result.group_counts.nonzero().flatten().tolist():
        # Trainer takes a metric whose name ends in "loss" as one to minimise.
        figures[f"group_{names[group]}_loss"] = result.group_loss[group].item()
        figures[f"group_{names[group]}_accuracy"] = result.group_accuracy[group].item()
    is_regression = not result.class_names
    return {
        name: value
        for name, value in figures.items()
        if not (is_regression and name.endswith("accuracy"))
    }
