"""Monte Carlo summaries."""

from torch import Tensor


def mean_and_error(draws: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean over the first axis and its standard error, which is NaN for one draw."""
    mean, count = draws.mean(0), len(draws)
    return mean, ((draws - mean).square().sum(0) / (count * (count - 1))).sqrt()
