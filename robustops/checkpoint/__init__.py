"""The checkpoint file, and saving any parts into it."""

from robustops.checkpoint.file import CheckpointError
from robustops.checkpoint.parts import load_checkpoint, save_checkpoint

__all__ = ["CheckpointError", "load_checkpoint", "save_checkpoint"]
