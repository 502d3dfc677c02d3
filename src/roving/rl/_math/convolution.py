"""A two-dimensional convolution in JAX that is quick on a CPU inside a loop too.

XLA has a fast kernel for one layout. Outside loops it converts any convolution to that, but inside
one, such as a scan over minibatches, the gradient's convolutions take thirty times as long. So they
are written out here in that layout, between barriers that keep XLA from changing it.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from roving.rl._math.arrays import Array, jax

Sizes = Sequence[int]


def convolve(
    images: Array, kernel: Array, stride: Sizes, padding: Sizes = (0, 0), dilation: Sizes = (1, 1)
) -> Array:
    """Convolve images of shape (N, H, W, C) with a kernel of shape (h, w, C, channels)."""
    sides = [(each, each) for each in padding]
    plain = partial(jax.lax.conv_general_dilated, dimension_numbers=("NHWC", "HWIO", "NHWC"))
    if jax.default_backend() != "cpu":
        return plain(images, kernel, stride, sides, rhs_dilation=dilation)
    barrier: Callable[[Any], Any] = jax.lax.optimization_barrier

    def pinned(x: Array, weight: Array, *geometry: object) -> Array:
        return barrier(plain(*barrier((x, weight)), *geometry))

    def forward(x: Array, weight: Array) -> Array:
        return pinned(x, weight, stride, sides, (1, 1), dilation)

    def backward(saved: tuple[Array, Array], gradient: Array) -> tuple[Array, Array]:
        x, weight = saved
        of_images, of_kernel = [], []
        for axis, pad in enumerate(padding):
            size, reach = x.shape[axis + 1], (weight.shape[axis] - 1) * dilation[axis] + 1
            # With a stride, the last window may stop short of the edge.
            unused = (size + 2 * pad - reach) % stride[axis]
            of_images.append((reach - 1 - pad, reach - 1 - pad + unused))
            of_kernel.append((pad, pad - unused))
        flipped = weight[::-1, ::-1].swapaxes(2, 3)
        by_channel, as_kernel = x.transpose(3, 1, 2, 0), gradient.transpose(1, 2, 0, 3)
        return (
            pinned(gradient, flipped, (1, 1), of_images, stride, dilation),
            pinned(by_channel, as_kernel, dilation, of_kernel, (1, 1), stride).transpose(
                1, 2, 0, 3
            ),
        )

    function = jax.custom_vjp(forward)
    function.defvjp(lambda x, weight: (forward(x, weight), (x, weight)), backward)
    return function(images, kernel)
