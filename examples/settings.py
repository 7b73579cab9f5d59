"""A recipe's two settings, the CPU-sized one and the paper's, and the precision that it runs in."""

import argparse
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from common import choose_device, command_line
from torch import nn

import robustops

Setting = argparse.Namespace


def setting_options(description: str | None, cpu: Mapping[str, Any]) -> argparse.ArgumentParser:
    """A command line with an option for each value of the CPU-sized setting."""
    parser = command_line(description, cpu["steps"])
    parser.add_argument("--paper", action="store_true", help="take the paper's defaults, for a GPU")
    parser.add_argument("--precision", choices=("float32", "bfloat16"), default="float32")
    for name, value in cpu.items():
        kind: dict[str, Any] = {"type": type(value)}
        if isinstance(value, bool):
            kind = {"action": argparse.BooleanOptionalAction}
        elif isinstance(value, list):
            kind = {"type": type(value[0]), "nargs": "+"}
        if name != "steps":
            option = f"--{name.replace('_', '-')}"
            parser.add_argument(option, default=value, help=f"default {value}", **kind)
    return parser


def read_setting(
    parser: argparse.ArgumentParser, paper: Callable[[Setting], Mapping[str, Any]]
) -> Setting:
    """`--paper` replaces the defaults, so an option that is given holds in either setting."""
    if (given := parser.parse_args()).paper:
        parser.set_defaults(**paper(given))
    setting = parser.parse_args()
    setting.device = choose_device(setting.device)
    setting.precision = getattr(torch, setting.precision)
    return setting


def autocast(setting: Setting) -> torch.autocast:
    return torch.autocast(setting.device.type, torch.bfloat16, setting.precision == torch.bfloat16)


def measure(
    setting: Setting, model: nn.Module, batches: Iterable[Any], **options: Any
) -> robustops.Evaluation:
    with autocast(setting):
        return robustops.evaluate(model, batches, **options)
