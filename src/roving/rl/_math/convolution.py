"""Convolutions and dense products in JAX, with gradients that are quick on a CPU.

XLA has a fast kernel for one layout of each, and a gradient has another. Outside loops it converts
any convolution, but inside one, such as a scan over minibatches, the gradient's take thirty times
as long. So the gradients are written out here in the fast layouts, between barriers that keep XLA
from changing them.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from roving.rl._math.arrays import Array, jax

Sizes = Sequence[int]


def multiply(rows: Array, weight: Array) -> Array:
    """Multiply rows of shape (N, inputs) by a weight of shape (outputs, inputs)."""
    if jax.default_backend() != "cpu":
        return rows @ weight.T
    barrier: Callable[[Any], Any] = jax.lax.optimization_barrier

    def derivative(given: Sequence[Array], changes: Sequence[Array]) -> tuple[Array, Array]:
        (x, w), (of_x, of_w) = given, changes
        # Run backwards, this transposes the outputs' gradient first.
        return x @ w.T, of_x @ w.T + barrier(of_w @ x.T).T

    function = jax.custom_jvp(lambda x, w: x @ w.T)
    function.defjvp(derivative)
    return function(rows, weight)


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
        # In one move, nearly every number would miss the cache.
        by_channel = barrier(x.transpose(1, 2, 0, 3)).transpose(3, 0, 1, 2)
        as_kernel = gradient.transpose(1, 2, 0, 3)
        return (
            pinned(gradient, flipped, (1, 1), of_images, stride, dilation),
            pinned(by_channel, as_kernel, dilation, of_kernel, (1, 1), stride).transpose(
                1, 2, 0, 3
            ),
        )

    function = jax.custom_vjp(forward)
    function.defvjp(lambda x, weight: (forward(x, weight), (x, weight)), backward)
    return function(images, kernel)
