"""The overrides that connect Transformers' Trainer to a criterion."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from functools import cached_property
from pathlib import Path
from typing import Any, override

import torch
from accelerate.utils import convert_to_fp32
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR
from torch.utils.data import DataLoader, Dataset, Sampler
from transformers import (
    DataCollator,
    EvalPrediction,
    PreTrainedModel,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)
from transformers.trainer_utils import EvalLoopOutput, TrainOutput, get_last_checkpoint

from robustops.checkpoint.file import claimed
from robustops.data.groups import Groups, Names
from robustops.data.sampling import BalancedSampler
from robustops.evaluation.metrics import GroupMetrics
from robustops.integrations.transformers.batches import GroupCollator, model_inputs
from robustops.integrations.transformers.checkpoints import load_criterion, save_criterion
from robustops.integrations.transformers.groups import GroupNames
from robustops.integrations.transformers.modes import KeepBatchNormFrozen
from robustops.integrations.transformers.objective import Objective
from robustops.integrations.transformers.scores import figures_of, plain_loss, tally
from robustops.integrations.transformers.steps import SkipNonFiniteSteps
from robustops.losses.group_dro import GroupCriterion
from robustops.support.trees import snapshot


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
        >>> import tempfile
        >>> from transformers import GPT2Config, GPT2LMHeadModel
        >>> model = GPT2LMHeadModel(GPT2Config(vocab_size=8, n_embd=4, n_layer=1, n_head=1))
        >>> rows = [{"input_ids": [1, 2], "labels": [1, 2], "group": group} for group in (0, 1)]
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     args = TrainingArguments(folder, use_cpu=True, disable_tqdm=True)
        ...     trainer = GroupDROTrainer(model, args, criterion=robustops.GroupDROLoss(2))
        ...     "test_worst_group_loss" in trainer.predict(rows).metrics
        True
    """

    model: Any

    def __init__(
        self,
        model: nn.Module | None = None,
        args: TrainingArguments | None = None,
        data_collator: DataCollator | None = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        model_init: Callable[..., PreTrainedModel] | None = None,
        compute_loss_func: None = None,
        compute_metrics: Callable[[EvalPrediction], dict[str, float]] | None = None,
        callbacks: list[TrainerCallback] | None = None,
        optimizers: tuple[Optimizer | None, LambdaLR | None] = (None, None),
        optimizer_cls_and_kwargs: tuple[type[Optimizer], dict[str, Any]] | None = None,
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
        dataset = eval_dataset if train_dataset is None else train_dataset
        self._groups = GroupNames(group_names, criterion, group_column, dataset)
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
        self._metrics: GroupMetrics | None = None
        self._frozen = KeepBatchNormFrozen()
        self.add_callback(self._frozen)

    @cached_property
    def _objective(self) -> Objective:
        return Objective(
            self.criterion,
            self.group_column,
            self.shift_labels,
            self.ignore_model_loss,
            self.args.device,
        )

    @override
    def train(
        self,
        resume_from_checkpoint: str | os.PathLike[str] | bool | None = None,
        trial: Any = None,
        ignore_keys_for_eval: list[str] | None = None,
    ) -> TrainOutput:
        folder = resume_from_checkpoint
        if folder is True:
            folder = get_last_checkpoint(str(self.args.output_dir))
        # With True and no checkpoint, Trainer itself reports that.
        resume: str | bool | None = bool(resume_from_checkpoint) or None
        if folder and folder is not True:
            resume = os.path.expanduser(folder)
            load_criterion(self.criterion, self.group_names, Path(resume))
        elif self.model_init is not None:
            # Each run then has a new model, as in a hyperparameter search.
            self.criterion.load_state_dict(self._first_state)
        self.criterion.train()
        vars(self).pop("_objective", None)
        with ExitStack() as on_exit:
            # Each trial of a search has a folder of its own.
            if self.args.save_strategy != "no" and trial is None:
                on_exit.enter_context(
                    claimed(Path(str(self.args.output_dir), "checkpoint-N").resolve())
                )
            on_exit.callback(self._frozen.release)
            on_exit.callback(self._objective.abandon_step)
            return super().train(resume, trial, ignore_keys_for_eval)

    @override
    def get_batch_samples(
        self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device
    ) -> tuple[list[Any], Tensor | int | None]:
        batches, num_items = super().get_batch_samples(epoch_iterator, num_batches, device)
        self._objective.begin_step(self.state.global_step + 1, self.state.max_steps)
        if batches and self.args.gradient_accumulation_steps > 1:
            if not self._objective.knows_own_loss:
                first = self._prepare_inputs(dict(batches[0]))
                self._objective.own_loss(self.model, first, is_training=True)
            self._objective.split_step(batches)
        return batches, num_items

    @override
    def training_step(
        self,
        model: nn.Module,
        inputs: dict[str, Any],
        num_items_in_batch: Tensor | int | None = None,
    ) -> Tensor:
        # Each micro-batch returns its share of the step, which Trainer would divide by this.
        self.current_gradient_accumulation_steps = 1
        loss = super().training_step(model, inputs, num_items_in_batch)
        self._objective.end_micro_batch()
        return loss

    @override
    def compute_loss(
        self,
        model: nn.Module,
        inputs: dict[str, Any],
        return_outputs: bool = False,
        num_items_in_batch: Tensor | int | None = None,
    ) -> Tensor | tuple[Tensor, Any]:
        found = self._objective.run(model, self.model, inputs)
        if model.training:
            loss = self._objective.training_loss(found)
        else:
            if self._metrics is not None:
                tally(self._metrics, found, inputs, self.accelerator)
            loss = plain_loss(self.criterion, found)
        return (loss, found.outputs) if return_outputs else loss

    @override
    def prediction_step(
        self,
        model: nn.Module,
        inputs: dict[str, Any],
        prediction_loss_only: bool,
        ignore_keys: list[str] | None = None,
    ) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        if inputs.get("labels") is None:
            # Trainer then calls the model itself, and not compute_loss.
            inputs = model_inputs(inputs, self.group_column)
        results = super().prediction_step(model, inputs, prediction_loss_only, ignore_keys)
        return convert_to_fp32(results) if self.accelerator.native_amp else results

    @override
    def evaluation_loop(
        self,
        dataloader: DataLoader[Any],
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> EvalLoopOutput:
        self._frozen.note_modes(self.model)
        metrics = GroupMetrics(loss=self.criterion.loss, ignore_index=self.criterion.ignore_index)
        self._metrics = metrics
        try:
            output = super().evaluation_loop(
                dataloader, description, prediction_loss_only, ignore_keys, metric_key_prefix
            )
        finally:
            self._metrics = None
        assert output.metrics is not None
        with suppress(ValueError):  # There is no row to score in data without labels.
            result = metrics.compute()
            # Trainer's figure is a mean of the batches' means, which depends on the batch size.
            output.metrics[f"{metric_key_prefix}_loss"] = result.loss
            for name, value in figures_of(result, self._groups).items():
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
            save_criterion(self.criterion, self.group_names, Path(folder))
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
        dataset: Dataset[Any],
        description: str,
        batch_size: int,
        sampler_fn: Callable[[Dataset[Any]], Sampler[Any]] | None = None,
        is_training: bool = False,
        dataloader_key: str | None = None,
    ) -> DataLoader[Any]:
        def make_sampler(dataset: Dataset[Any]) -> Any:
            sampler = None if sampler_fn is None else sampler_fn(dataset)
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
