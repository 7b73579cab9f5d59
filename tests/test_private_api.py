"""Every private name of another library that the package uses, and the test of its behaviour."""

import ast
import ctypes
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.testing import assert_close

import robustops
from robustops import GroupDROLoss, WeightAverage, cross_entropy
from robustops.support import torch_private
from robustops.support.assertions import require

TESTS = Path(__file__).parent
# In spite of their underscores, these are the documented interface of a named tuple.
PUBLIC = {"_asdict", "_fields", "_make", "_replace"}
TESTED_BY = {
    "test_function_transforms": "_C _are_functorch_transforms_active _current_level _has_storage",
    "test_tracers_record_the_op_rather_than_its_result": (
        "_len_torch_dispatch_stack _python_dispatch"
    ),
    "test_a_fingerprint_tells_apart_views_of_one_address": "_dynamo",
    "test_values_that_cannot_be_read_are_asserted": "_assert_async",
    "test_another_use_that_autograd_would_miss": "_autograd _top_saved_tensors_default_hooks",
    "test_a_model_under_hooks_with_the_loss_outside": "_raw_saved_",
    "test_class_weights_changed_in_place_are_followed": "_version",
    "test_averaged_spectral_norm_layers_have_a_norm_of_one": "_SpectralNorm _u _v",
    "test_a_hooks_cached_weight_follows_the_average_and_comes_back": (
        "_forward_pre_hooks _tensor_name"
    ),
    "test_process_groups_and_dtensors": "_world",
    "test_a_bad_gradient_under_a_finite_loss_leaves_no_trace": "_foreach_norm",
    "test_a_view_of_a_parameter_is_kept": "_base",
    "test_a_setting_that_loading_would_undo_is_refused": "_anneal_func_type _milestones",
    "test_a_gradient_penalty": "_is_zerotensor",
    "test_a_checkpoint_does_not_change_a_run_with_persistent_workers": "_iterator",
    "test_a_modules_own_tables_stay_live": (
        "_buffers _modules _non_persistent_buffers_set _parameters"
    ),
    "test_wrappers_add_nothing_to_a_name": (
        "_checkpoint_wrapped_module _fsdp_wrapped_module _orig_mod"
    ),
    "test_state_goes_through_a_parent_module": "_load_from_state_dict _save_to_state_dict",
    "test_replicating_asks_the_criterion": "_replicate_for_data_parallel",
}
FRAMEWORKS = {"_on_before_batch_transfer", "_prepare_inputs", "_signature_columns"}
# Attributes of our own that are only ever written through `vars`, or that earlier releases stored.
STORED = {"_packers", "_process_group"}


def foreign_private_names(tree, defined):
    """Those that a file reads but the package never defines, and the methods that it overrides."""
    used = set()
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(attr=name, ctx=ast.Load()):
                used.add(name)
            case ast.Constant(str(text)) if re.fullmatch(r"torch[\w.]*:[\w.]+|_\w+", text):
                used.update(re.split("[.:]", text))
            case ast.alias(name) | ast.ImportFrom(str(name)):
                used.update(name.split("."))
            case ast.JoinedStr(parts):
                defined = defined | {part.value for part in parts if isinstance(part, ast.Constant)}
    return {name for name in used - defined - PUBLIC if re.fullmatch(r"_[A-Za-z]\w*", name)}


def test_every_private_name_is_in_one_file_and_has_a_test():
    package = Path(robustops.__file__).parent
    trees = {path: ast.parse(path.read_bytes()) for path in package.rglob("*.py")}
    defined = set()
    for node in (node for tree in trees.values() for node in ast.walk(tree)):
        match node:
            case ast.ClassDef(name=name) | ast.FunctionDef(name=name) | ast.Name(name, ast.Store()):
                defined.add(name)
            case ast.Attribute(attr=name, ctx=ast.Store()):
                defined.add(name)
    tested = set(" ".join(TESTED_BY.values()).split())
    home = trees.pop(Path(torch_private.__file__))
    assert foreign_private_names(home, set(vars(torch_private))) <= tested
    found = {
        path.relative_to(package).as_posix(): foreign_private_names(tree, defined)
        for path, tree in trees.items()
    }
    # An adapter's framework has private names of its own.
    strays = {
        name: names - (FRAMEWORKS if name.startswith("integrations/") else STORED)
        for name, names in found.items()
    }
    assert {name: names for name, names in strays.items() if names} == {}
    source = "".join(path.read_text(encoding="utf-8") for path in TESTS.rglob("test_*.py"))
    assert [test for test in TESTED_BY if f"def {test}(" not in source] == []


def test_the_package_imports_without_them_and_names_one_that_is_missed():
    code = """if True:
        import torch, torch.nn.utils.prune
        del torch._C._has_storage, torch._C._are_functorch_transforms_active, torch._assert_async
        del torch._C._dynamo.guards.TensorGuards, torch.nn.utils.parametrizations._SpectralNorm
        import robustops
        robustops.cross_entropy(torch.zeros(1, 2), torch.tensor([0]))
    """
    error = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    assert "robustops needs torch._C:_are_functorch_transforms_active" in error.splitlines()[-1]


def batch():
    return torch.randn(6, 4, requires_grad=True), torch.tensor([0, 1, 2, 3, 1, 1])


def layer():
    module = nn.Linear(2, 2)
    module.register_buffer("kept", torch.randn(2))
    module.register_buffer("cache", torch.randn(2), persistent=False)
    return module


def test_the_dlpack_table_has_the_version_and_the_function_that_the_kernels_call():
    class Table(ctypes.Structure):
        _fields_ = (("version", ctypes.c_uint32 * 2), ("pointers", ctypes.c_void_p * 5))

    prototype = ctypes.PYFUNCTYPE(ctypes.POINTER(Table), ctypes.py_object, ctypes.c_char_p)
    read_capsule = prototype(("PyCapsule_GetPointer", ctypes.pythonapi))
    table = read_capsule(torch.Tensor.__dlpack_c_exchange_api__, b"dlpack_exchange_api").contents
    # Before 1.2, a dense tensor could come without strides.
    assert (1, 2) <= tuple(table.version) < (2, 0)
    assert table.pointers[4] is not None


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("id_type", [torch.int64, torch.int16, torch.uint8, torch.bool])
def test_dlpack_describes_views_that_require_grad(dtype, id_type):
    base = torch.randn(7, 9, 5).to(dtype).requires_grad_()
    for logits in (base[1:, 1::2, 2:], base[2:3, 3:, 1].T[1:].T, base[3, :, 1].expand(4, 9)):
        target = torch.randint(2, (1 + len(logits), *logits.shape[2:])).to(id_type)[1:]
        actual = cross_entropy(logits, target)
        expected = F.cross_entropy(logits.to(actual.dtype), target.long())
        assert_close(actual, expected)
        assert_close(*(torch.autograd.grad(loss, logits) for loss in (actual, expected)))


def test_a_write_through_dlpack_does_not_reach_a_lazy_copy():
    criterion = GroupDROLoss(4)
    lazy, before = criterion.log_weights._lazy_clone(), criterion.log_weights.clone()
    logits, target = batch()
    criterion(logits, target, target)
    assert torch.equal(lazy, before)
    assert not torch.equal(criterion.log_weights, before)


def test_a_tensor_that_outlived_torch_func():
    (logits, target), escaped = batch(), []
    torch.func.grad(lambda x: escaped.append(x * logits) or x.sum())(torch.ones(()))
    losses = [loss(escaped[0], target) for loss in (cross_entropy, F.cross_entropy)]
    assert_close(*(torch.autograd.grad(loss, logits, retain_graph=True) for loss in losses))


def test_values_that_cannot_be_read_are_asserted():
    class Opaque(torch.Tensor):
        pass

    require(torch.tensor([True, True]).as_subclass(Opaque), "the cause")
    with pytest.raises(RuntimeError, match="the cause"):
        require(torch.tensor([True, False]).as_subclass(Opaque), "the cause")


def test_debug_unwrap_shows_every_id_under_vmap():
    logits, target = batch()
    with pytest.raises(IndexError, match="target holds 4"):
        torch.func.vmap(torch.func.grad(cross_entropy))(logits, target + 1)


def test_every_batch_norm_and_no_other_layer_is_found():
    norms = [nn.BatchNorm1d(2), nn.BatchNorm2d(2), nn.BatchNorm3d(2), nn.SyncBatchNorm(2)]
    others = [nn.InstanceNorm1d(2, track_running_stats=True), nn.GroupNorm(1, 2), nn.LayerNorm(2)]
    model = nn.ModuleList(norms + others)
    robustops.freeze_batch_norm(model)
    assert [layer for layer in model.train() if layer.training] == others


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.double(),
        lambda model: model.load_state_dict(nn.Sequential(layer()).state_dict(), assign=True),
        lambda model: setattr(model[0], "weight", nn.Parameter(torch.randn(2, 2))),
        lambda model: setattr(model[0], "kept", torch.randn(2)),
        lambda model: model.__setitem__(0, layer()),
    ],
    ids=["cast", "assigned", "parameter", "buffer", "module"],
)
def test_a_modules_own_tables_stay_live(change):
    model = nn.Sequential(layer())
    latest = WeightAverage(model, decay=0.0)
    latest.update()
    change(model)
    for tensor in model.state_dict().values():
        tensor.add_(1)
    latest.update()
    assert_close(latest.state_dict()["means"][0]["tensors"], dict(model.state_dict()))


@pytest.fixture
def one_rank():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.filterwarnings("ignore:.*(FSDP|FullyShardedDataParallel|NO_SHARD)")
@pytest.mark.usefixtures("one_rank")
@pytest.mark.parametrize(
    "wrap",
    [
        lambda model: torch.compile(nn.parallel.DistributedDataParallel(model), backend="eager"),
        checkpoint_wrapper,
        lambda model: FullyShardedDataParallel(
            model, device_id=torch.device("cpu"), use_orig_params=True
        ),
    ],
    ids=["compile", "checkpoint", "fsdp"],
)
def test_wrappers_add_nothing_to_a_name(wrap):
    model, other = layer(), layer()
    expected = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    average = WeightAverage(wrap(model))
    average.update()
    average.copy_to(other)
    assert_close(dict(other.state_dict()), expected)


def test_a_checkpoint_of_a_compiled_model_fits_the_plain_one(tmp_path):
    model, other = layer(), layer()
    robustops.save_checkpoint(tmp_path / "run.pt", model=torch.compile(model, backend="eager"))
    robustops.load_checkpoint(tmp_path / "run.pt", model=other)
    assert_close(other.state_dict(), model.state_dict())


def test_state_goes_through_a_parent_module():
    trained, fresh, larger = (nn.ModuleDict({"loss": GroupDROLoss(size)}) for size in (4, 4, 5))
    logits, target = batch()
    trained.loss(logits, target, target)
    state = trained.state_dict()
    assert list(state) == ["loss.log_weights", "loss.level", "loss.absence"]
    fresh.load_state_dict(state)
    assert torch.equal(fresh.loss.group_weights, trained.loss.group_weights)
    state["loss.other"] = state.pop("loss.level")
    assert fresh.load_state_dict(state, strict=False) == (["loss.level"], ["loss.other"])
    with pytest.raises(RuntimeError, match="size mismatch for log_weights"):
        larger.load_state_dict(state, strict=False)


def test_replicating_asks_the_criterion():
    # Without parameters or buffers, torch copies nothing to the GPUs.
    assert len(nn.parallel.replicate(robustops.CrossEntropyLoss(), [0, 1])) == 2
    with pytest.raises(RuntimeError, match="DataParallel would drop the state"):
        nn.parallel.replicate(nn.Sequential(GroupDROLoss(2)), [0, 1])
