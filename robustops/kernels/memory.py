"""Where a tensor's elements lie: whether they exist, and whether they overlap."""

from torch import Tensor


def address_range(tensor: Tensor) -> tuple[int, int]:
    """From the first element to just past the last."""
    if tensor.numel() == 0:
        return 0, 0
    start = tensor.data_ptr()
    if tensor.is_contiguous():
        return start, start + tensor.nbytes
    last = sum((size - 1) * stride for stride, size in varying_dimensions(tensor))
    return start, start + (last + 1) * tensor.itemsize


def check_stored(tensor: Tensor, name: str) -> tuple[int, int]:
    """Refuse a tensor whose storage was resized under it, as by FSDP. Returns its addresses."""
    start, end = address_range(tensor)
    needed = tensor.storage_offset() * tensor.itemsize + end - start
    if end > start and (not start or tensor.untyped_storage().nbytes() < needed):
        raise ValueError(f"the storage of {name} has been freed or shrunk, or was never allocated")
    return start, end


def varying_dimensions(tensor: Tensor) -> list[tuple[int, int]]:
    """The stride and size of each dimension that has more than one index."""
    return [pair for pair in zip(tensor.stride(), tensor.shape, strict=True) if pair[1] > 1]


def may_overlap_itself(tensor: Tensor) -> bool:
    if tensor.is_contiguous():
        return False
    reach = 0
    for stride, size in sorted(varying_dimensions(tensor)):
        if stride <= reach:
            return True
        reach += stride * (size - 1)
    return False


def may_overlap(first: Tensor, second: Tensor) -> bool:
    (start, end), (other_start, other_end) = address_range(first), address_range(second)
    return start < other_end and other_start < end
