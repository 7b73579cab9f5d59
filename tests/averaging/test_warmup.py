import pytest
import torch
from torch import nn

from robustops import WeightAverage
from tests.support.averaged_models import averaged, holding


@pytest.mark.parametrize("warmup", [True, False])
def test_the_decay_of_each_update_through_resuming(warmup):
    model, expected = holding(torch.zeros(1, dtype=torch.float64)), 0
    average = WeightAverage(model, 0.6, warmup=warmup)
    for earlier, value in enumerate(torch.randn(20).tolist()):
        decay = min(0.6, (1 + earlier) / (10 + earlier)) if warmup else 0.6
        expected = decay * expected + (1 - decay) * value if earlier else value
        nn.init.constant_(model.weight, value)
        average.update()
        assert averaged(average)["weight"].item() == pytest.approx(expected, rel=1e-12)
        state, average = average.state_dict(), WeightAverage(model, warmup=not warmup)
        average.load_state_dict(state)


@pytest.mark.parametrize(
    ("decay", "steps", "norm"), [(0.9999, 380, nn.Identity), (0.999, 600, nn.BatchNorm1d)]
)
def test_a_slow_average_of_a_short_run_is_as_good_as_the_model(decay, steps, norm):
    targets = torch.arange(1000) % 10
    inputs = torch.randn(10, 16)[targets] + 0.8 * torch.randn(1000, 16)
    hidden = [layer for _ in range(3) for layer in (nn.Linear(16, 16), norm(16), nn.ReLU())]
    model = nn.Sequential(*hidden, nn.Linear(16, 10))
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    averages = [WeightAverage(model, decay), WeightAverage(model, decay, warmup=False)]
    for rows in torch.randint(500, (steps, 32)):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs[rows]), targets[rows]).backward()
        optimizer.step()
        for average in averages:
            average.update()

    def accuracy():
        return (model.eval()(inputs[500:]).argmax(1) == targets[500:]).float().mean().item()

    own = accuracy()
    with averages[0].applied():
        warm = accuracy()
    with averages[1].applied():
        cold = accuracy()
    assert warm > own - 0.01 > 0.9
    assert cold < own - 0.05
