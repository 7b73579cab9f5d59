"""Group DRO in the Trainer of Hugging Face Transformers."""

from robustops.integrations.transformers.trainer import GroupDROTrainer

__all__ = ["GroupDROTrainer"]
