"""SWAD as a Lightning callback."""

from robustops.integrations.lightning.callback import SWADCallback

__all__ = ["SWADCallback"]
