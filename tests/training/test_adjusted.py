import torch
from torch import nn
from torch.testing import assert_close

from robustops import AdjustedModel, choose_tau, evaluate, normalize_logits
from tests.support.problems import make_data, make_model


def test_evaluates_to_the_score_that_choose_tau_found():
    model, (input, target, _) = make_model(), make_data(200)
    counts = [1, 10, 100]
    search = choose_tau(model(input), target, counts, taus=[0.1])
    result = evaluate(AdjustedModel(model, counts, search.tau), [(input, target)])
    assert_close(result.balanced_accuracy, search.score, rtol=1e-6, atol=0)
    assert result.balanced_accuracy != evaluate(model, [(input, target)]).balanced_accuracy


def test_weight_normalisation_of_a_model_with_keywords_and_a_mapping_output():
    class Keyed(nn.Linear):
        def forward(self, *, pixels):
            return {"logits": super().forward(pixels)}

    model, pixels = Keyed(4, 3), torch.randn(5, 4)
    adjusted = AdjustedModel(model, model.weight, 2, adjust=normalize_logits)
    expected = model(pixels=pixels)["logits"] / model.weight.square().sum(1)
    assert_close(adjusted(pixels=pixels), expected)
