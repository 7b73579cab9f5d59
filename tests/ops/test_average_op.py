import math
import os
import sys

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing._internal.two_tensor import TwoTensor

from robustops import backend_name
from robustops.kernels.cpu import native
from robustops.ops.average import average_
from robustops.ops.average_plan import Fingerprint, Plan
from robustops.support.dtypes import FLOAT_TYPES
from tests.support.averaged_models import assert_identical
from tests.support.triton_compiler import compile_launches

# Empty, 0-d, and either side of a vector, a Triton block and a thread's task.
SHAPES = [(), (0, 3), (1,), (15,), (4, 4), (17,), (4097,), (3, 11_000), (5,)]


def through_the_dispatcher(averages, values, weight):
    torch.ops.robustops.average_(averages, values, torch.as_tensor(weight))


def check_against_float64(averages, values, weight=0.3):
    def wide(tensor):
        return tensor.to(torch.promote_types(tensor.dtype, torch.float64))

    expected = [torch.lerp(wide(a), wide(v), weight) for a, v in zip(averages, values, strict=True)]
    before = [value.clone() for value in values]
    average_(averages, values, weight)
    assert_identical(values, before)
    for average, exact in zip(averages, expected, strict=True):
        # The inputs are of order 1. The interpreter truncates to bfloat16: a whole last place.
        place = torch.finfo(average.dtype).eps
        torch.testing.assert_close(wide(average), exact, rtol=place, atol=2 * min(place, 2**-23))


@pytest.mark.parametrize("average_type", FLOAT_TYPES)
def test_every_size_and_pair_of_types(device, average_type):
    cases = [(shape, dtype) for dtype in FLOAT_TYPES for shape in SHAPES]
    averages = [torch.rand(shape, dtype=average_type, device=device) for shape, _ in cases]
    values = [torch.rand(shape, dtype=dtype, device=device) for shape, dtype in cases]
    check_against_float64(averages, values)


def test_any_strides_and_nothing_beside_them(device):
    views = [
        lambda x: x.flatten()[1:49].view(2, 2, 3, 4),
        lambda x: x.flatten()[:48].view(2, 3, 4, 2).permute(0, 3, 1, 2),
        lambda x: x.view(2, 2, 3, 8)[..., ::2],
    ]
    for average_view in views:
        for value_view in [*views, lambda x: x[:4].expand(2, 2, 3, 4)]:
            memory = torch.rand(96, device=device)
            before = memory.clone()
            check_against_float64([average_view(memory)], [value_view(torch.rand_like(memory))])
            average_view(before).copy_(average_view(memory))
            assert_identical(memory, before)


def test_complex_conjugated_and_negated_values(device):
    value = torch.rand(5, dtype=torch.complex64, device=device)
    average = torch.rand_like(value)
    for view in (value, value.conj(), value.to(torch.complex128)):
        check_against_float64([average], [view])
    for view in (value[:1].imag, value[:1].conj().imag):
        check_against_float64([torch.rand(1, device=device)], [view])


def test_integers_are_copied(device):
    values = [torch.tensor(2**60 + 1, device=device), torch.rand(5000, device=device) > 0.5]
    averages = [torch.zeros_like(value) for value in values]
    average_(averages, values, 0.1)
    assert_identical(averages, values)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("dither", [0.0, 1.0])
def test_constants_keep_their_bits_and_extremes_their_meaning(device, dither):
    def update(average, value, weight):
        pair = [torch.tensor(average, device=device)], [torch.tensor(value, device=device)]
        Plan(*pair).run(*pair, weight, dither)
        return pair[0][0].cpu()

    largest = torch.finfo().max
    constants = [-math.inf, math.inf, -0.0, 0.0, 0.1, -largest, 1e-42]
    for weight in (0.0, 1e-9, 0.3, 1.0):
        bits = update(constants, constants, weight).view(torch.int32)
        assert_identical(bits, torch.tensor(constants).view(torch.int32))
    extremes = update([-math.inf, 1, -largest], [1, -math.inf, largest], 0.5)
    assert extremes.tolist() == [-math.inf, -math.inf, 0]
    assert update([1.0, -1.0], [-2.0, 2.0], 1 / 3).abs().max() < 1e-7
    assert update([math.nan, 1e30], [1.0, 2.0], 1.0).tolist() == [1, 2]
    assert update([1.0, 2.0], [math.nan, math.inf], 0.0).tolist() == [1, 2]


def test_dither_makes_steps_below_the_last_place_count(device):
    """On both sides of a power of two, where the spacing of floats changes."""
    start = torch.tensor([1.0, 1.0, -1.0, -1.0, 1.5], device=device)
    values = [start + torch.tensor([1, -1, 1, -1, 1], device=device)]
    moved = 0
    for dither in (torch.arange(16) + 0.5) / 16:
        averages = [start.clone()]
        Plan(averages, values).run(averages, values, 2.0**-26, dither.item())
        moved += (averages[0] - start) / 16
    assert_identical(moved, (values[0] - start) * 2.0**-26)


def test_the_weight_may_be_a_tensor_or_a_numpy_number(device):
    tensors = [torch.tensor([0.25], dtype=dtype, device=device) for dtype in FLOAT_TYPES]
    for weight in (*tensors, torch.tensor(0.25), np.float32(0.25)):
        average = torch.zeros(3, device=device)
        average_([average], [torch.ones(3, device=device)], weight)
        assert average.tolist() == [0.25] * 3


def test_a_tied_pair_is_updated_once(device):
    average, value = torch.zeros(3, device=device), torch.ones(3, device=device)
    average_([average, average.detach()], [value, value], 0.5)
    average_([average], [average], 0.5)
    average_([], [], 0.5)
    assert average.tolist() == [0.5] * 3


def test_the_bits_do_not_depend_on_the_thread_count():
    start, value = torch.randn(2, 200_003)
    threads, results = torch.get_num_threads(), []
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            results.append(start.clone())
            average_(results[-1].split(7001), value.split(7001), 0.3)
    finally:
        torch.set_num_threads(threads)
    assert_identical(*results)


@pytest.mark.parametrize("call", [average_, through_the_dispatcher])
def test_autograd_notices_the_write(device, call):
    average = torch.nn.Parameter(torch.ones(3, device=device))
    loss = average.square().sum()
    call([average], [torch.zeros(3, device=device)], 0.5)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def shrunk(size):
    tensor = torch.ones(4)
    tensor.untyped_storage().resize_(size)
    return tensor


REFUSED = {
    "2 averages but 1 values": lambda x: ([x, x.clone()], [x.clone()], 0.5),
    r"values\[0\] has shape": lambda x: ([x], [torch.ones(3)], 0.5),
    r"values\[0\] has device meta": lambda x: ([x], [x.to("meta")], 0.5),
    "listed with tensors on the meta": lambda x: ([x, x.to("meta")], [x + 1, x.to("meta")], 0.5),
    "cannot follow": lambda x: ([x], [x.long()], 0.5),
    "float8": lambda x: ([x], [x.to(torch.float8_e5m2)], 0.5),
    "sparse": lambda x: ([x], [x.to_sparse()], 0.5),
    r"averages\[1\] has been freed": lambda x: ([x, shrunk(0)], [x + 1, x + 1], 0.5),
    r"values\[0\] has been freed or shrunk": lambda x: ([x], [shrunk(8)], 0.5),
    "expanded": lambda x: ([x[:1].expand(4)], [x + 1], 0.5),
    r"averages\[0\] and averages\[1\] overlap": lambda x: ([x, x], [x + 1, x + 2], 0.5),
    r"values\[0\] and averages\[0\] overlap": lambda x: ([x[1:]], [x[:3]], 0.5),
    "from 0 to 1, got nan": lambda x: ([x], [x + 1], math.nan),
    "one floating-point number": lambda x: ([x], [x + 1], torch.ones(2)),
}


@pytest.mark.parametrize("call", [average_, through_the_dispatcher])
@pytest.mark.parametrize("message", REFUSED)
def test_bad_input_is_named_and_nothing_is_written(call, message):
    average = torch.arange(4.0)
    with pytest.raises((ValueError, TypeError), match=message):
        call(*REFUSED[message](average))
    assert average.tolist() == [0, 1, 2, 3]


def test_addresses_that_are_handles_are_compared_only_within_a_storage(monkeypatch):
    memory = np.zeros(4, dtype=np.float32)
    first, second = torch.from_numpy(memory[:3]), torch.from_numpy(memory[1:])
    with pytest.raises(ValueError, match="overlap"):
        Plan([first], [second])
    # The two storages now stand for two buffers on Apple's GPU, whose handles lie close together.
    monkeypatch.setattr("robustops.ops.average_plan._TRUE_ADDRESS_DEVICES", ())
    Plan([first], [second])
    with pytest.raises(ValueError, match="overlap"):
        Plan([first[1:]], [first[:2]])


def test_memory_that_moves_between_calls_is_found_again(device):
    average, value = torch.rand(3, 3, device=device), torch.rand(3, 3, device=device)
    check_against_float64([average], [value])
    check_against_float64([average], [value.t_()])
    value.data = torch.rand_like(value)
    check_against_float64([average], [value])
    value.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="freed"):
        average_([average], [value], 0.5)


def test_a_fingerprint_tells_apart_views_of_one_address():
    """It rests on a private class of torch's, so this is also the test of that class."""
    tensor = torch.ones(2, 2, dtype=torch.complex64)
    fingerprint = Fingerprint([tensor])
    assert fingerprint.matches([tensor.detach()])
    views = tensor.t(), tensor[:1], tensor.view(torch.float64), tensor.conj(), tensor.to_sparse()
    for other in (*views, tensor.clone(), tensor.to("meta"), None):
        assert not fingerprint.matches([other])
    assert not fingerprint.matches([])


def test_subclasses():
    class Tagged(torch.Tensor):
        pass

    average = torch.zeros(2).as_subclass(Tagged)
    average_([average], [torch.ones(2)], 0.5)
    assert average.tolist() == [0.5, 0.5]
    wrapper = TwoTensor(torch.zeros(2), torch.ones(2))
    average_([wrapper], [torch.ones(2)], 0.5)
    assert (wrapper.a.tolist(), wrapper.b.tolist()) == ([0.5, 0.5], [1, 1])


def test_opcheck():
    averages, values = [torch.rand(3), torch.rand(2, 2)], [torch.rand(3).half(), torch.rand(2, 2)]
    results = torch.library.opcheck(
        torch.ops.robustops.average_, (averages, values, torch.tensor(0.3))
    )
    assert set(results.values()) == {"SUCCESS"}


def test_a_sweep_of_weights_compiles_at_most_twice():
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(average_, fullgraph=True, backend=counter)
    averages, expected, values = [torch.zeros(3)], [torch.zeros(3)], [torch.rand(3)]
    for weight in (0.5, 0.3, 0.2, 0.1, 0.05):
        compiled(averages, values, weight)
        average_(expected, values, weight)
    assert_identical(averages, expected)
    assert counter.frame_count <= 2


def launch_each_variant():
    pairs = [(torch.float32, torch.float32), (torch.float32, torch.bfloat16)]
    pairs += [(torch.float64, torch.float64), (torch.int64, torch.int64)]
    averages, values = ([torch.ones(9, dtype=pair[side]) for pair in pairs] for side in (0, 1))
    for weight in (0.5, 1.0, 0.0, 1e-3):
        average_(averages, values, weight)
    average_([torch.ones(50_000)], [torch.ones(50_000)], 0.1)
    pair = averages[:1], values[:1]
    Plan(*pair).run(*pair, torch.tensor(0.5), 1.0)


def test_the_triton_kernel_compiles_to_wide_loads_without_spills():
    pytest.importorskip("triton")
    records = compile_launches(launch_each_variant, ["80", "90"])
    # One for each variant and architecture, and none for another weight or size.
    assert len(records) == 10
    for record in records:
        assert record["spilled_bytes"] == 0, record
        assert record["has_128_bit_loads"], record


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.usefixtures("two_threads")
def test_a_forked_worker_does_not_hang():
    def averaged_in_worker(_):
        torch.set_num_threads(2)
        average_(averages, values, 0.5)
        return averages[0][-1].item()

    averages, values = [torch.zeros(200_000)], [torch.ones(200_000)]
    assert averaged_in_worker(None) == 0.5
    loader = torch.utils.data.DataLoader(
        [0], num_workers=1, collate_fn=averaged_in_worker, multiprocessing_context="fork"
    )
    assert list(loader) == [0.75]


def test_a_missing_build_says_how_to_make_one(monkeypatch):
    monkeypatch.setitem(sys.modules, f"robustops.kernels.cpu._{backend_name()}", None)
    native._load.cache_clear()
    with pytest.raises(ImportError, match=r"pip install \."):
        average_([torch.zeros(1)], [torch.ones(1)], 0.5)


@pytest.mark.large
def test_more_than_two_billion_elements():
    device = "cuda" if torch.cuda.is_available() else "cpu"
    average, value = torch.ones(2, 2**31 + 5, dtype=torch.bfloat16, device=device)
    value[-1] = 3
    average_([average], [value], 0.5)
    assert (average[-1].item(), average[:-1].max().item()) == (2, 1)
