"""The ways to spread a model over ranks, and a way to bring a rank's error home."""

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel


def shard(model):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    fully_shard(model[0], mesh=mesh)  # 7 rows, so the shards are uneven
    return fully_shard(model, mesh=mesh)


WRAPPERS = {"plain": lambda model: model, "ddp": DistributedDataParallel, "fsdp": shard}


def error_of(function, *args, **options):
    try:
        function(*args, **options)
    except Exception as error:
        return error
