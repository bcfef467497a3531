"""A 3×3 convolution with a quarter of the multiplications, by Winograd's algorithm F(4×4, 3×3).

The filters and the images' 4×4 tiles are treated as polynomials, and evaluated at 0, ±1, ±2 and ∞ along each axis. At
each of these 36 points the convolution is one matrix product over the channels, and the output is interpolated from
the products. After `_split_batches`, images are shaped [image, row, column, channel].
"""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from fedloom.training.kernels.matrix_products import multiply_matrices, reject_second_derivatives, sum_outer_products

_FILTER_TRANSFORM_1D = torch.tensor([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, -24]]) / 24
_FILTER_TRANSFORM = torch.kron(_FILTER_TRANSFORM_1D, _FILTER_TRANSFORM_1D).view(6, 6, 9)
_FLIPPED_FILTER_TRANSFORM = _FILTER_TRANSFORM.flip(2)
_VALUES_PER_CHUNK = 1 << 20
"""A batch is processed in chunks of this many input values, so that they stay in the CPU cache."""
_MIN_CHANNELS, _MIN_TILES = 128, 64
"""Below these sizes, transforming the tiles or the filters takes longer than it saves."""


def try_conv2d(images: Tensor, weight: Tensor, bias: Tensor | None = None, *geometry: object) -> Tensor | None:
    """Compute `functional.conv2d`, or return None if the convolution is small or unsupported.

    `geometry` is the stride, padding, dilation and groups, as `nn.Conv2d` passes them.
    """
    if geometry != ((1, 1), (1, 1), (1, 1), 1) or min(weight.shape[:2]) < _MIN_CHANNELS:
        return None
    if not images.is_contiguous(memory_format=torch.channels_last):
        return None
    image_count, channels, height, width = images.shape
    if (
        weight.shape[1:] != (channels, 3, 3)
        or height % 4
        or width % 4
        or image_count * height * width < 16 * _MIN_TILES
    ):
        return None
    outputs: Tensor = _Convolution.apply(images, weight)
    return outputs if bias is None else outputs.add_(bias[:, None, None])


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, images: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(images, weight)
        filters, shape = _transform_filters(_FILTER_TRANSFORM, weight), (len(images), len(weight), *images.shape[2:])
        outputs = torch.empty(shape, dtype=images.dtype, memory_format=torch.channels_last)
        for image_chunk, output_chunk in _split_batches(images, outputs):
            tiles = _transform_tiles(_evaluate_with_halo, image_chunk)
            _interpolate_tiles(map(multiply_matrices, tiles, (matrix.t() for matrix in filters)), output_chunk)
        return outputs

    @staticmethod
    def backward(ctx: Any, output_gradient: Tensor) -> tuple[Tensor, Tensor]:
        """The input gradient is the same convolution, of `output_gradient` with flipped filters."""
        reject_second_derivatives()
        images, weight = ctx.saved_tensors
        filters = _transform_filters(_FLIPPED_FILTER_TRANSFORM, weight)
        weight_gradient = weight.new_zeros(9, weight.numel() // 9)
        input_gradient = torch.empty_like(images, memory_format=torch.channels_last)
        for image_chunk, gradient_chunk, destination in _split_batches(images, output_gradient, input_gradient):
            gradient_tiles = list(_transform_tiles(_evaluate_with_halo, gradient_chunk))
            _interpolate_tiles(map(multiply_matrices, gradient_tiles, filters), destination)
            pairs = zip(gradient_tiles, _transform_tiles(_evaluate_without_halo, image_chunk), strict=True)
            sums = (sum_outer_products(left.flatten(0, 2), right.flatten(0, 2)) for left, right in pairs)
            for block in _FLIPPED_FILTER_TRANSFORM:
                weight_gradient.addmm_(block.t(), torch.stack(list(islice(sums, 6))).flatten(1))
        return input_gradient, weight_gradient.view(3, 3, *weight.shape[:2]).permute(2, 3, 0, 1)


def _split_batches(*batches: Tensor) -> Iterator[tuple[Tensor, ...]]:
    chunk_count = -(-batches[0].numel() // _VALUES_PER_CHUNK)
    return zip(*(batch.permute(0, 2, 3, 1).contiguous().chunk(chunk_count) for batch in batches), strict=True)


def _transform_filters(transform: Tensor, weight: Tensor) -> list[Tensor]:
    """Return one [output channel, input channel] matrix for each of the 36 points."""
    taps = weight.permute(2, 3, 0, 1).reshape(9, -1)
    return [matrix.view(weight.shape[:2]) for block in transform for matrix in block @ taps]


def _transform_tiles(evaluate_axis: Callable[[Tensor, int], Iterator[Tensor]], images: Tensor) -> Iterator[Tensor]:
    return (tiles for strips in evaluate_axis(images, 1) for tiles in evaluate_axis(strips, 2))


def _interpolate_tiles(products: Iterator[Tensor], destination: Tensor) -> None:
    strips = [_interpolate_axis(islice(products, 6), 2, torch.empty_like(destination[:, ::4])) for _ in range(6)]
    _interpolate_axis(strips, 1, destination)


def _split_tile_lines(images: Tensor, axis: int) -> tuple[Tensor, ...]:
    """Return four views: the first, second, third and fourth row or column of every tile."""
    return torch.unflatten(images, axis, (-1, 4)).unbind(axis + 1)


def _evaluate_with_halo(images: Tensor, axis: int) -> Iterator[Tensor]:
    """Yield the tiles' values at the six points of `axis`. Each tile includes the adjacent line on either side."""
    a, b, c, d = _split_tile_lines(images, axis)
    even, odd, boundary_count = d - b, c - a, a.shape[axis] - 1
    at_zero, at_infinity = even.sub(b, alpha=4), c.add(odd, alpha=4)
    at_zero.narrow(axis, 1, boundary_count).add_(d.narrow(axis, 0, boundary_count), alpha=4)
    at_infinity.narrow(axis, 0, boundary_count).sub_(a.narrow(axis, 1, boundary_count))
    yield at_zero
    yield from _add_and_subtract(d.sub(b, alpha=4), c.sub(a, alpha=4), 1)
    yield from _add_and_subtract(even, odd, 2)
    yield at_infinity


def _evaluate_without_halo(images: Tensor, axis: int) -> Iterator[Tensor]:
    """Yield the tiles' values at the six points of `axis`."""
    a, b, c, d = _split_tile_lines(images, axis)
    yield a.contiguous()
    yield from _add_and_subtract(a + c, b + d, 1)
    yield from _add_and_subtract(a.add(c, alpha=4), b.add(d, alpha=4), 2)
    yield d.contiguous()


def _add_and_subtract(even: Tensor, odd: Tensor, point: int) -> tuple[Tensor, Tensor]:
    """Return `even + point * odd` and `even - point * odd`. The second overwrites `even`."""
    return even.add(odd, alpha=point), even.sub_(odd, alpha=point)


def _interpolate_axis(values: Iterable[Tensor], axis: int, destination: Tensor) -> Tensor:
    zero, one, minus_one, two, minus_two, infinity = values
    (even_1, odd_1), (even_2, odd_2) = _add_and_subtract(one, minus_one, 1), _add_and_subtract(two, minus_two, 1)
    a, b, c, d = _split_tile_lines(destination, axis)
    torch.add(zero.add_(even_1), even_2, out=a)
    torch.add(odd_1, odd_2, alpha=2, out=b)
    torch.add(even_1, even_2, alpha=4, out=c)
    torch.add(infinity.add_(odd_1), odd_2, alpha=8, out=d)
    return destination
