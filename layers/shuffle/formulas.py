"""The shuffles and their argument checks in plain PyTorch, for any size. TorchScript can compile all of it."""

import torch
from torch import Tensor


def check_rank(name: str, shape: list[int]) -> None:
    if len(shape) < 3:
        raise ValueError(f"{name} must have at least 3 axes, got shape {shape}")


def check_channel_shuffle(name: str, shape: list[int], groups: int, channels_last: bool) -> None:
    check_rank(name, shape)
    channels = shape[-1 if channels_last else 1]
    if channels % groups != 0:
        raise ValueError(f"groups must divide the {channels} channels of {name}, got {groups}")


def check_pixel_shuffle(shape: list[int], factor: int, channels_last: bool, inverse: bool) -> None:
    check_rank("x", shape)
    channels, rows, columns = (shape[-1], shape[-3], shape[-2]) if channels_last else (shape[-3], shape[-2], shape[-1])
    if factor >= 2147483648:  # Its square would overflow the sizes of an empty tensor.
        raise ValueError(f"factor must be less than 2^31, got {factor}")
    if inverse and (rows % factor != 0 or columns % factor != 0):
        raise ValueError(f"factor must divide the height {rows} and the width {columns} of x, got {factor}")
    if not inverse and channels % (factor * factor) != 0:
        raise ValueError(f"the square of factor must divide the {channels} channels of x, got factor {factor}")


def checked_channels(shapes: list[list[int]], chunks: int, channels_last: bool) -> list[int]:
    """Those of each tensor of a `cat_shuffle`."""
    if len(shapes) == 0:
        raise ValueError("tensors must hold at least one tensor, got none")
    first = shapes[0]
    check_rank("each of tensors", first)
    axis = len(first) - 1 if channels_last else 1
    for shape in shapes:
        if len(shape) != len(first) or shape[:axis] != first[:axis] or shape[axis + 1 :] != first[axis + 1 :]:
            raise ValueError(f"tensors may differ only in their channels, got {first} and {shape}")
    channels = [shape[axis] for shape in shapes]
    for name, count in [("the number of tensors", len(shapes)), ("chunks", chunks)]:
        if sum(channels) % count != 0:
            raise ValueError(f"{name} must divide the {sum(channels)} channels of all tensors, got {count}")
    return channels


def _lies_channels_last(x: Tensor) -> bool:
    """`is_contiguous` cannot be asked that under vmap."""
    return (x.dim() == 4 or x.dim() == 5) and x.stride(1) == 1 and x.stride(-1) != 1


def _copy(x: Tensor) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format)


def _shuffled(x: Tensor, axis: int, groups: int, inverse: bool) -> Tensor:
    members = x.size(axis) // groups
    shape = list(x.shape)
    split = x.reshape(shape[:axis] + ([members, groups] if inverse else [groups, members]) + shape[axis + 1 :])
    return _copy(split.transpose(axis, axis + 1)).view(shape)


def channel_shuffle(x: Tensor, groups: int, channels_last: bool, inverse: bool = False) -> Tensor:
    if not channels_last and _lies_channels_last(x):
        return _shuffled(x.movedim(1, -1), x.dim() - 1, groups, inverse).movedim(-1, 1)
    return _shuffled(x, x.dim() - 1 if channels_last else 1, groups, inverse)


def pixel_shuffle(x: Tensor, factor: int, channels_last: bool, inverse: bool) -> Tensor:
    if not channels_last and x.dim() == 4 and _lies_channels_last(x):
        return _pixels_shuffled(x.movedim(1, -1), factor, True, inverse).movedim(-1, 1)
    return _pixels_shuffled(x, factor, channels_last, inverse)


def _pixels_shuffled(x: Tensor, factor: int, channels_last: bool, inverse: bool) -> Tensor:
    """The last three axes become five, which are put in a new order and merged."""
    batch, square = list(x.shape[:-3]), factor * factor
    first, second, third = x.size(-3), x.size(-2), x.size(-1)
    if channels_last and inverse:
        split, order = [first // factor, factor, second // factor, factor, third], [0, 2, 4, 1, 3]
        merged = [first // factor, second // factor, third * square]
    elif channels_last:
        split, order = [first, second, third // square, factor, factor], [0, 3, 1, 4, 2]
        merged = [first * factor, second * factor, third // square]
    elif inverse:
        split, order = [first, second // factor, factor, third // factor, factor], [0, 2, 4, 1, 3]
        merged = [first * square, second // factor, third // factor]
    else:
        split, order = [first // square, factor, factor, second, third], [0, 3, 1, 4, 2]
        merged = [first // square, second * factor, third * factor]
    axes = list(range(len(batch))) + [len(batch) + axis for axis in order]
    return _copy(x.reshape(batch + split).permute(axes)).view(batch + merged)


def cat_shuffle(
    tensors: list[Tensor], groups: int, sizes: list[int], channels_last: bool, inverse: bool
) -> list[Tensor]:
    """Parts with `sizes` channels."""
    axis = -1 if channels_last else 1
    whole = channel_shuffle(torch.cat(tensors, axis), groups, channels_last, inverse)
    return [whole] if len(sizes) == 1 else [part.clone() for part in whole.split(sizes, axis)]
