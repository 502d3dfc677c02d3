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
    """Multiply rows of shape (..., inputs) by a weight of shape (outputs, inputs)."""
    if jax.default_backend() != "cpu" or len(weight) == 1:
        return rows @ weight.T
    barrier: Callable[[Any], Any] = jax.lax.optimization_barrier

    def derivative(given: Sequence[Array], changes: Sequence[Array]) -> tuple[Array, Array]:
        (x, w), (of_x, of_w) = given, changes
        # Run backwards, this transposes the outputs' gradient first.
        turned = barrier(of_w @ x.reshape(-1, x.shape[-1]).T)
        return (outputs := x @ w.T), of_x @ w.T + turned.T.reshape(outputs.shape)

    function = jax.custom_jvp(lambda x, w: x @ w.T)
    function.defjvp(derivative)
    return function(rows, weight)


def multiply_columns(weight: Array, columns: Array) -> Array:
    """Multiply a weight of shape (outputs, inputs) by columns of shape (inputs, N), on a CPU."""
    barrier: Callable[[Any], Any] = jax.lax.optimization_barrier

    def derivative(given: Sequence[Array], changes: Sequence[Array]) -> tuple[Array, Array]:
        (w, x), (of_w, of_x) = given, changes
        # Run backwards, this transposes the weight first.
        return w @ x, of_w @ x + barrier(w.T).T @ of_x

    function = jax.custom_jvp(lambda w, x: w @ x)
    function.defjvp(derivative)
    return function(weight, columns)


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

    def of_images(x: Array, weight: Array, gradient: Array) -> Array:
        # Each place within a stride has taps of its own, and becomes a block of channels.
        # Spreading the gradient out instead would multiply mostly zeros.
        gaps = [apart if step > 1 else 1 for step, apart in zip(stride, dilation, strict=True)]
        rest = [apart // gap for apart, gap in zip(dilation, gaps, strict=True)]
        spread = _padded(weight, 0, [(0, 0, gap - 1) for gap in gaps])
        whole = _padded(spread, 0, [(0, -spread.shape[n] % stride[n], 0) for n in (0, 1)])
        taps = [whole.shape[n] // stride[n] for n in (0, 1)]
        phases = whole.reshape(taps[0], stride[0], taps[1], stride[1], *whole.shape[2:])
        flipped = phases[::-1, :, ::-1].transpose(0, 2, 5, 1, 3, 4)
        full = [((taps[n] - 1) * rest[n],) * 2 for n in (0, 1)]
        blocks = pinned(gradient, flipped.reshape(*flipped.shape[:3], -1), (1, 1), full, None, rest)
        count, height, width, _ = blocks.shape
        woven = blocks.reshape(count, height, width, *stride, -1).swapaxes(2, 3)
        woven = woven.reshape(count, height * stride[0], width * stride[1], -1)
        lacking = [x.shape[n] - woven.shape[n] for n in (1, 2)]
        return _padded(woven, 1, [(-padding[n], lacking[n] + padding[n], 0) for n in (0, 1)])

    def of_kernel(x: Array, weight: Array, gradient: Array) -> Array:
        ends = []
        for axis, pad in enumerate(padding):
            reach = (weight.shape[axis] - 1) * dilation[axis] + 1
            # With a stride, the last window may stop short of the edge.
            ends.append((pad, pad - (x.shape[axis + 1] + 2 * pad - reach) % stride[axis]))
        # In one move, nearly every number would miss the cache.
        by_channel = barrier(x.transpose(1, 2, 0, 3)).transpose(3, 0, 1, 2)
        as_kernel = gradient.transpose(1, 2, 0, 3)
        return pinned(by_channel, as_kernel, dilation, ends, None, stride).transpose(1, 2, 0, 3)

    def backward(saved: tuple[Array, Array], gradient: Array) -> tuple[Array, Array]:
        return of_images(*saved, gradient), of_kernel(*saved, gradient)

    function = jax.custom_vjp(forward)
    function.defvjp(lambda x, weight: (forward(x, weight), (x, weight)), backward)
    return function(images, kernel)


def _padded(array: Array, first: int, amounts: Sequence[tuple[int, int, int]]) -> Array:
    """Put zeros before, after and between the items of two axes. A negative amount cuts."""
    none = [(0, 0, 0)]
    return jax.lax.pad(array, array.dtype.type(0), [*none * first, *amounts, *none * (2 - first)])
