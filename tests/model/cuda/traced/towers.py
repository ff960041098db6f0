"""Vision towers on the null GPU, which has neither values nor cuDNN's convolutions."""

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from treadle.model.vision import encoder
from treadle.types import to_device


class _JoiningOnTheDevice(TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), options=None):
        given = arguments, options or {}
        if any(isinstance(each, torch.Tensor) and each.is_cuda for each in tree_leaves(given)):
            device = torch.device("cuda", 0)
            given = tree_map_only(torch.Tensor, lambda each: each if each.is_cuda else to_device(each, device), given)
        return function(*given[0], **given[1])


def _by_patch(pixels, weight, bias, stride, *_):
    """A convolution whose windows don't overlap is one matrix product."""
    assert tuple(stride) == weight.shape[2:]
    grid = [size // step for size, step in zip(pixels.shape[2:], stride, strict=True)]
    patches = pixels.reshape(len(pixels), *grid, weight[0].numel())
    return torch.nn.functional.linear(patches, weight.flatten(1), bias).movedim(-1, 1)


def keep_sizes_on_the_host(patch):
    """Qwen's tower reads its pictures' sizes back from the device, so a real one waits more often than a traced one."""

    def encoded(*arguments, encode=encoder.Vision._encoded):
        with _JoiningOnTheDevice():
            return encode(*arguments)

    patch.setattr(
        encoder, "_on", lambda device, value, on=encoder._on: on(device, value) if value.is_floating_point() else value
    )
    patch.setattr(encoder.Vision, "_encoded", encoded)
    for name in ("conv2d", "conv3d"):
        patch.setattr(torch.nn.functional, name, _by_patch)
