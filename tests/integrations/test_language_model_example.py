import re

import pytest
import torch
import torch.nn.functional as F

from examples import language_model_domains as example
from robustops import GroupDROLoss

pytestmark = pytest.mark.skipif(
    not hasattr(F, "linear_cross_entropy"), reason="this torch has no linear_cross_entropy"
)


def printed_weights(output, name):
    return [float(weight) for weight in re.findall(rf"{re.escape(name)} +(\S+) ", output)]


def test_runs_on_its_own_texts(monkeypatch, capsys):
    texts = example.built_in_texts
    monkeypatch.setattr(example, "built_in_texts", lambda s: [(n, t[:2000]) for n, t in texts(s)])
    example.main(["--steps", "3", "--batch-size", "6"])
    output = capsys.readouterr().out
    weights = torch.tensor([printed_weights(output, n) for n in ("code", "prose", "random digits")])
    torch.testing.assert_close(weights.sum(0), torch.ones(3), atol=2e-3, rtol=0)
    assert weights[:, 0].tolist() == pytest.approx([0.333] * 3)


def test_the_reference_loss_keeps_the_noisy_file_from_taking_the_weight(tmp_path, capsys):
    easy, noisy = tmp_path / "easy.txt", tmp_path / "noisy.txt"
    easy.write_text("été à l'ombre\n" * 20, encoding="utf-8")
    noisy.write_bytes(bytes(torch.randint(256, (4000,)).tolist()))
    example.main([str(easy), str(noisy), "--steps", "15", "--batch-size", "4"])
    equal, plain, excess = printed_weights(capsys.readouterr().out, str(noisy))
    assert equal == 0.5
    assert plain > 0.9
    assert excess < 0.6


@pytest.mark.parametrize(("content", "message"), [(None, "No such file"), ("a\n", "1 sequences")])
def test_a_bad_file_is_named(tmp_path, capsys, content, message):
    path = tmp_path / "text.txt"
    if content is not None:
        path.write_text(content)
    with pytest.raises(SystemExit):
        example.main([str(path)])
    error = capsys.readouterr().err
    assert message in error
    assert path.name in error


def test_masked_chunked_losses_equal_the_fused_call_and_no_logits_are_saved():
    texts = [("a", b"short\nand a longer line\n" * 6), ("b", b"0123456789" * 70)]
    (tokens, domains), _ = example.split(texts, "cpu")
    model, hidden, shapes = example.LanguageModel().double(), [], set()
    model.norm.register_forward_hook(lambda _, __, output: hidden.append(output))
    with torch.autograd.graph.saved_tensors_hooks(lambda x: shapes.add(x.shape) or x, lambda x: x):
        losses = model(tokens)
    chunked = GroupDROLoss(2).reduce(losses, domains, mask=tokens != example.PADDING)
    fused = GroupDROLoss(2)(model.head(hidden[0]).transpose(1, 2), tokens, domains)
    torch.testing.assert_close(chunked, fused)
    gradients = [
        torch.autograd.grad(loss, list(model.parameters()), retain_graph=True)
        for loss in (chunked, fused)
    ]
    torch.testing.assert_close(*gradients)
    assert {shape for shape in shapes if example.VOCABULARY in shape} == {model.head.weight.shape}
