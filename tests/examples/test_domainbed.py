import pytest

from tests.support.data_folders import TINY, write_image


def write_domains(folder, **domains):
    for domain, classes in domains.items():
        for name, color in classes.items():
            for number in range(5):
                write_image(folder / domain / name / f"{number}.png", color)


def test_a_domain_that_lacks_a_class_keeps_the_numbering(example, tmp_path):
    write_domains(tmp_path, art={"cat": "red", "dog": "red"}, photo={"dog": "red"})
    names, (_, labels, domains) = example("domainbed").load(tmp_path)
    assert names == ["art", "photo"]
    assert (labels.tolist(), domains.tolist()) == ([0] * 5 + [1] * 10, [0] * 10 + [1] * 5)


@pytest.mark.filterwarnings("ignore:the validation loss has not converged")
@pytest.mark.parametrize("setting", [(), ("--paper", "--workers", 0)])
def test_the_held_out_domain_is_never_trained_on(run, tmp_path, setting):
    # The domains contradict each other, so what one teaches is always wrong in the other.
    write_domains(tmp_path, art={"a": "black", "b": "white"}, photo={"a": "white", "b": "black"})
    options = ("--steps", 24, "--validations", 4, "--learning-rate", 3e-3)
    table = run("domainbed", tmp_path, *TINY, *setting, *options)
    assert len(table) == 5
    assert all(row == {"art": 0, "photo": 0, "Mean": 0} for row in table.values())
