"""A random matrix that is multiplied without being stored."""

import math

import torch
from torch import Tensor, nn

# A few small matrix products beat log2(n) passes of additions, which are bound by memory.
_RADIX = 32


class Fastfood(nn.Module):
    """Multiply a vector `(d,)` by a frozen random `(D, d)` matrix in O(D) memory, O(D log d) time.

    The vector is padded to n, the next power of two. Each block of n rows is H G Pi H B: H is
    the Hadamard matrix, B holds random signs, Pi is a permutation and G holds standard normal
    numbers. The blocks are interleaved and scaled so that the entries have variance 1 / d.

    Args:
        rows, columns: D and d.
        generator: a CPU generator that draws the matrix; by default the global one.

    >>> Fastfood(1000, 10)(torch.ones(10)).shape
    torch.Size([1000])

    Le, Sarlós and Smola, "Fastfood: Approximate Kernel Expansions in Loglinear Time", 2013.
    """

    signs: Tensor
    permutation: Tensor
    gains: Tensor
    hadamard: Tensor

    def __init__(self, rows: int, columns: int, generator: torch.Generator | None = None) -> None:
        super().__init__()
        if rows < 1 or columns < 1:
            raise ValueError(f"rows and columns must be at least 1, not {rows} and {columns}")
        self.rows, self.columns = rows, columns
        size = 1 << (columns - 1).bit_length()
        # Blocks run along the last axis, so the permutation they share moves contiguous memory.
        shape = (size, math.ceil(rows / size))
        signs = torch.randint(2, shape, generator=generator, dtype=torch.float32).mul_(2).sub_(1)
        gains = torch.randn(shape, generator=generator, dtype=torch.float32)
        gains /= (gains.square().mean() * size * columns).sqrt()
        hadamard = torch.ones(1, 1)
        while len(hadamard) < _RADIX:
            hadamard = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), hadamard)
        self.register_buffer("signs", signs)
        self.register_buffer("permutation", torch.randperm(size, generator=generator))
        self.register_buffer("gains", gains)
        self.register_buffer("hadamard", hadamard, persistent=False)

    def forward(self, vector: Tensor) -> Tensor:
        """The `(D,)` product with a `(d,)` vector."""
        if vector.shape != (self.columns,):
            raise ValueError(f"vector must have shape ({self.columns},), not {tuple(vector.shape)}")
        padded = nn.functional.pad(vector, (0, len(self.signs) - len(vector)))
        mixed = self._transform(self.signs * padded[:, None]).index_select(0, self.permutation)
        return self._transform(self.gains * mixed).flatten()[: self.rows]

    def _transform(self, blocks: Tensor) -> Tensor:
        """Multiply by H, one Kronecker factor at a time."""
        size, done = len(blocks), 1
        while done < size:
            radix = min(_RADIX, size // done)
            factor = self.hadamard[:radix, :radix].expand(done, radix, radix)
            blocks = factor.bmm(blocks.view(done, radix, -1))
            done *= radix
        return blocks.view(size, -1)
