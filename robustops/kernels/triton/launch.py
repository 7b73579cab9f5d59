"""Launches a kernel without asking Triton each time which compiled variant fits."""

import functools
from collections.abc import Hashable, Iterable
from typing import Any

import torch
import triton.language as tl
from triton import knobs
from triton.runtime import driver

# A fused product and sum rounds a logit differently in two places that must agree. And if asked for
# assertions, Triton would also check every addition.
_OPTIONS = {"enable_fp_fusion": False, "sanitize_overflow": False}


class Launcher:
    """One compiled variant of a kernel. It runs on the current stream of its device.

    It takes plain tuples, which are quicker to build and to unpack. `kinds` gives the named tuples
    that the kernel's first arguments become for the compiler.
    """

    def __init__(
        self, kernel: Any, device: torch.device, warps: int, kinds: tuple[Any, ...], asserts: bool
    ) -> None:
        self._kernel, self._index, self._kinds = kernel, device.index, kinds
        self._options = {**_OPTIONS, "num_warps": warps, "debug": asserts}
        self._compiled: Any = None

    def __call__(self, programs: int, *arguments: Any) -> None:
        # A profiler's hooks get the long way.
        if (kept := self._compiled) is not None and not knobs.runtime.launch_enter_hook.calls:
            active = driver.active
            current = active.get_current_device()
            if current == self._index or self._index is None:
                stream, metadata = active.get_current_stream(current), kept.packed_metadata
                kept.run(
                    programs, 1, 1, stream, kept.function, metadata, None, None, None, *arguments
                )
                return
        named = *map(_named, self._kinds, arguments), *arguments[len(self._kinds) :]
        # A CPU tensor, under Triton's interpreter, has no index and so switches nothing.
        with torch.cuda.device(-1 if self._index is None else self._index):
            compiled = self._kernel[(programs,)](*named, **self._options)
        # The interpreter compiles nothing. For AMD, Triton also specialises on storages' sizes.
        if not torch.version.hip:
            self._compiled = compiled


def _named(kind: Any, values: Any) -> Any:
    if kind is None:
        return values
    is_constant = tl.constexpr in kind.__annotations__.values()
    return kind._make(map(tl.constexpr, values) if is_constant else values)


@functools.cache
def launcher(
    kernel: Any,
    device: torch.device,
    warps: int,
    variant: Hashable,
    kinds: tuple[Any, ...] = (),
    asserts: bool = False,
) -> Launcher:
    """`variant` must tell apart all the arguments that Triton would compile for separately.

    Those are the constants, the tensors' types, which tensors are None, which addresses 16 divides,
    and the `integer_kinds` of integers that the kernel does not exempt. It cannot exempt those
    in tuples.
    """
    return Launcher(kernel, device, warps, kinds, asserts)


def integer_kinds(integers: Iterable[int | None]) -> tuple[int | None, ...]:
    """Triton compiles for 1, for multiples of 16 and for the rest, each in 32 bits and in 64."""
    return tuple(
        [
            n if n is None or n == 1 else (3 if n % 16 else 2) + (0 if -(2**31) <= n < 2**31 else 2)
            for n in integers
        ]
    )


def power_of_two_at_least(size: int) -> int:
    """As `triton.next_power_of_2`, whose wrapper costs microseconds."""
    return 1 << max(size - 1, 0).bit_length()


def divide_up(size: int, step: int) -> int:
    return -(-size // step)
