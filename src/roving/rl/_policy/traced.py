"""A PyTorch module's computation as plain data, and the code that runs it with NumPy or JAX.

from_torch.py traces a module into *steps*, each of which is one of PyTorch's core operations. A
checkpoint stores them. So actors and loaded policies need neither PyTorch nor the user's code, and
the learner compiles the module into its update with all the rest. Calling back into PyTorch would
carry any module, but makes a small MLP's gradient step about ninety times slower.
"""

import itertools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from functools import partial, partialmethod, reduce
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from roving import UsageError
from roving.rl._math.arrays import Array, jax, jnp
from roving.rl._math.convolution import convolve

INPUT, WEIGHT, FROZEN, CONSTANT = "input", "weight", "frozen", "constant"
"""The steps that compute nothing. A frozen weight is stored with the others, and is not learnt."""

OF_PYTHON: dict[str, Callable[..., Any]] = {
    f"operator.{name}": getattr(operator, name)
    for name in ("getitem", "add", "sub", "mul", "floordiv", "mod")
}
"""The steps that take one of several results, or work out a size from that of the batch."""


class Step(NamedTuple):
    """One operation. The last step's result is the module's.

    An argument is JSON. {"step": n} is an earlier step's result, {"float": "-inf"} a number that
    JSON lacks, and {"dtype": "float32"} a type.
    """

    operation: str
    arguments: list[Any]
    keywords: dict[str, Any]


class Program:
    """Steps that are ready to run.

    Args:
        steps: The steps.
        find: Returns the function of an operation, given its name with the overload.
        dtype: Returns a type, given its name.
    """

    def __init__(
        self,
        steps: Sequence[Step],
        find: Callable[[str], Callable[..., Any]],
        dtype: Callable[[str], Any],
    ) -> None:
        self._find, self._dtype = find, dtype
        self._calls = list(map(self._prepare, steps))

    def __call__(self, weights: Mapping[str, Array], x: Array) -> Array:
        results: list[Any] = [weights, x]
        for call in self._calls:
            results.append(call(results))
        return results[-1]

    def _prepare(self, step: Step) -> Callable[[list[Any]], Any]:
        if step.operation == INPUT:
            return operator.itemgetter(1)
        if step.operation == WEIGHT:
            return lambda results: results[0][step.arguments[0]]
        function = OF_PYTHON.get(step.operation) or self._find(step.operation)
        if step.operation == FROZEN:
            return lambda results: function(results[0][step.arguments[0]])
        getters = list(map(self._getter, step.arguments))
        named = {key: self._getter(value) for key, value in step.keywords.items()}
        return lambda results: function(
            *[get(results) for get in getters], **{key: get(results) for key, get in named.items()}
        )

    def _getter(self, argument: Any) -> Callable[[list[Any]], Any]:
        match argument:
            case {"step": index}:
                return operator.itemgetter(index + 2)
            case {"float": text}:
                argument = float(text)
            case {"dtype": name}:
                argument = self._dtype(name)
            case list() if any(isinstance(each, dict | list) for each in argument):
                getters = list(map(self._getter, argument))
                return lambda results: [get(results) for get in getters]
        return lambda results: argument


_SAME_NAME = "abs ceil cos exp expm1 floor log log1p log2 maximum minimum sign sin sqrt tanh where"
_RENAMED = {
    "mul": "multiply", "neg": "negative", "pow": "power", "atan2": "arctan2", "atan": "arctan",
    "eq": "equal", "ne": "not_equal", "gt": "greater", "ge": "greater_equal", "lt": "less",
    "le": "less_equal", "permute": "transpose", "view": "reshape",
    "unsqueeze": "expand_dims", "repeat": "tile", "flip": "flip", "bitwise_not": "invert",
    **{name: name for name in ("logical_not", "logical_and", "logical_or", "isnan", "isinf")},
    **{name: name for name in ("bitwise_and", "bitwise_or", *_SAME_NAME.split())},
}  # fmt: skip


class Operations:
    """PyTorch's core operations in NumPy, under PyTorch's names for them and their arguments.

    A row's result never depends on how many rows there are, so a run repeats on any number of
    workers. An argument that is not handled here fails the trial that each traced module is given.
    """

    xp: Any = np

    def program(self, steps: Sequence[Step]) -> Program:
        # JAX has no 64-bit numbers by default, and a network's indices need none.
        return Program(steps, self.find, lambda name: np.dtype(name.replace("64", "32")))

    def find(self, operation: str) -> Callable[..., Any]:
        name = operation.partition(".")[0].lstrip("_")
        if name in ("max", "min"):
            name = f"{name}_along" if operation.endswith(".dim") else ""
        if name in _RENAMED:
            return getattr(self.xp, _RENAMED[name])  # type: ignore[no-any-return]
        if callable(method := getattr(self, f"op_{name}", None)):
            return method  # type: ignore[no-any-return]
        raise UsageError(f"Roving cannot run PyTorch's operation {operation}.")

    # Sources.

    def op_frozen(self, x: Array) -> Array:
        return x

    def op_constant(self, values: Any, dtype: Any) -> Array:
        return self.xp.asarray(values, dtype)

    def op_scalar_tensor(self, value: Any, dtype: Any = np.float32) -> Array:
        return self.xp.asarray(value, dtype)

    def op_full(self, size: list[int], value: Any, dtype: Any = np.float32) -> Array:
        return self.xp.full(size, value, dtype)

    def op_full_like(self, x: Array, value: Any, dtype: Any = None) -> Array:
        return self.xp.full_like(x, value, dtype)

    def op_arange(self, start: Any, end: Any, step: Any = 1, dtype: Any = np.int32) -> Array:
        return self.xp.arange(start, end, step, dtype=dtype)

    # Shapes and types.

    def op_sym_size(self, x: Array, dim: int) -> int:
        return int(x.shape[dim])

    def op_alias(self, x: Array) -> Array:
        return x

    op_clone = op_alias

    def op_to_copy(self, x: Array, dtype: Any = None) -> Array:
        return x if dtype is None else x.astype(dtype)

    def op_expand(self, x: Array, size: list[int]) -> Array:
        own = (1,) * (len(size) - x.ndim) + x.shape
        return self.xp.broadcast_to(x, [a if b < 0 else b for a, b in zip(own, size, strict=True)])

    def op_squeeze(self, x: Array, dims: int | list[int]) -> Array:
        return x.squeeze(tuple(dim for dim in np.atleast_1d(dims).tolist() if x.shape[dim] == 1))

    def op_cat(self, parts: list[Array], dim: int = 0) -> Array:
        return self.xp.concatenate(parts, dim)

    def op_slice(
        self, x: Array, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
    ) -> Array:
        return self.op_select(x, dim, slice(start, end, step))

    def op_select(self, x: Array, dim: int, index: Any) -> Array:
        return x[(slice(None),) * (dim % x.ndim) + (index,)]

    def op_split_with_sizes(self, x: Array, sizes: list[int], dim: int = 0) -> list[Array]:
        ends = itertools.pairwise(itertools.accumulate(sizes, initial=0))
        return [self.op_slice(x, dim, start, end) for start, end in ends]

    op_index_select = op_select

    def op_index(self, x: Array, indices: list[Array]) -> Array:
        return x[tuple(slice(None) if each is None else each for each in indices)]

    def op_embedding(self, weight: Array, indices: Array, padding_idx: int = -1) -> Array:
        rows = weight[indices]
        return self.xp.where((indices == padding_idx)[..., None], self.op_frozen(rows), rows)

    def op_gather(self, x: Array, dim: int, index: Array) -> Array:
        return self.xp.take_along_axis(x, index, dim)

    def op_constant_pad_nd(self, x: Array, pad: list[int], value: float = 0) -> Array:
        sides = [*zip(pad[::2], pad[1::2], strict=True)][::-1]
        return self.xp.pad(x, [(0, 0)] * (x.ndim - len(sides)) + sides, constant_values=value)

    # Arithmetic and activations.

    def op_add(self, x: Array, other: Array, alpha: float = 1) -> Array:
        return x + (other if alpha == 1 else alpha * other)

    def op_sub(self, x: Array, other: Array, alpha: float = 1) -> Array:
        return x - (other if alpha == 1 else alpha * other)

    def op_div(self, x: Array, other: Array) -> Array:
        return (x / other).astype(np.float32)

    def op_reciprocal(self, x: Array) -> Array:
        return 1 / x

    def op_rsqrt(self, x: Array) -> Array:
        return 1 / self.xp.sqrt(x)

    def op_clamp(self, x: Array, min: Any = None, max: Any = None) -> Array:
        return self.xp.clip(x, min, max)

    def op_hardtanh(self, x: Array, min_val: float = -1, max_val: float = 1) -> Array:
        return self.xp.clip(x, min_val, max_val)

    def op_relu(self, x: Array) -> Array:
        return self.xp.maximum(x, 0)

    def op_leaky_relu(self, x: Array, negative_slope: float = 0.01) -> Array:
        return self.xp.where(x > 0, x, negative_slope * x)

    def op_elu(self, x: Array, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Array:
        below = alpha * self.xp.expm1(self.xp.minimum(x, 0) * input_scale)
        return scale * self.xp.where(x > 0, x, below)

    def op_sigmoid(self, x: Array) -> Array:
        return 0.5 + 0.5 * self.xp.tanh(0.5 * x)  # This form cannot overflow.

    def op_erf(self, x: Array) -> Array:
        # Abramowitz and Stegun, 7.1.26, which is as exact as float32.
        t = 1 / (1 + 0.3275911 * np.abs(x))
        terms = 1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592
        series = reduce(lambda total, term: (total + term) * t, terms, np.zeros_like(t))
        return np.sign(x) * (1 - series * np.exp(-x * x))

    def op_gelu(self, x: Array, approximate: str = "none") -> Array:
        if approximate == "tanh":
            return 0.5 * x * (1 + self.xp.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
        return 0.5 * x * (1 + self.op_erf(x / math.sqrt(2)))

    def op_softmax(self, x: Array, dim: int, half_to_float: bool) -> Array:
        powers = self.xp.exp(x - self.op_frozen(x.max(dim, keepdims=True)))
        return powers / self.op_sum(powers, [dim], True)

    def op_log_softmax(self, x: Array, dim: int, half_to_float: bool) -> Array:
        x = x - self.op_frozen(x.max(dim, keepdims=True))
        return x - self.xp.log(self.op_sum(self.xp.exp(x), [dim], True))

    # Reductions.

    def _reduce(self, name: str, x: Array, dim: Any = None, keepdim: bool = False) -> Array:
        axes = None if dim in (None, []) else tuple(np.atleast_1d(dim).tolist())
        return getattr(self._in_order(x), name)(axis=axes, keepdims=keepdim)

    op_sum = partialmethod(_reduce, "sum")
    op_mean = partialmethod(_reduce, "mean")
    op_amax = partialmethod(_reduce, "max")
    op_amin = partialmethod(_reduce, "min")
    op_any = partialmethod(_reduce, "any")

    def _in_order(self, x: Array) -> Array:
        """The order in which NumPy adds, and so its rounding, follows the layout in memory."""
        return np.ascontiguousarray(x)

    def op_argmax(self, x: Array, dim: int, keepdim: bool = False) -> Array:
        return x.argmax(dim, keepdims=keepdim)

    def op_max_along(self, x: Array, dim: int, keepdim: bool = False) -> tuple[Array, Array]:
        return self.op_amax(x, dim, keepdim), self.op_argmax(x, dim, keepdim)

    def op_min_along(self, x: Array, dim: int, keepdim: bool = False) -> tuple[Array, Array]:
        return self.op_amin(x, dim, keepdim), self.op_argmax(-x, dim, keepdim)

    def op_cumsum(self, x: Array, dim: int) -> Array:
        return x.cumsum(dim)

    def op_var(self, x: Array, dim: Any, correction: float = 1, keepdim: bool = False) -> Array:
        squares = self.op_sum((x - self.op_mean(x, dim, True)) ** 2, dim, keepdim)
        return squares / (x.size // squares.size - correction)

    def op_linalg_vector_norm(
        self, x: Array, ord: float = 2, dim: Any = None, keepdim: bool = False
    ) -> Array:
        total = self.op_sum(abs(x) ** ord, dim, keepdim)
        # The root's gradient at 0 would be NaN.
        return self.xp.where(total > 0, self.xp.where(total > 0, total, 1) ** (1 / ord), 0)

    # Layers. Those that give several results in PyTorch give only the first here.

    def op_mm(self, x: Array, weight: Array) -> Array:
        return np.matmul(weight.T, np.ascontiguousarray(x)[..., None])[..., 0]

    def op_bmm(self, x: Array, weight: Array) -> Array:
        x, weight = self._in_order(x), self._in_order(weight)
        return np.matmul(x[:, :, None], weight[:, None])[:, :, 0]

    def op_addmm(self, bias: Array, x: Array, weight: Array) -> Array:
        return self.op_mm(x, weight) + bias

    def op_convolution(
        self,
        x: Array,
        weight: Array,
        bias: Array,
        stride: list[int],
        padding: list[int],
        dilation: list[int],
        transposed: bool,
        output_padding: list[int],
        groups: int,
    ) -> Array:
        if transposed:
            raise NotImplementedError("a transposed convolution")
        stride, padding, dilation = (_each(n, x.ndim - 2) for n in (stride, padding, dilation))
        x = self._convolve(x, weight, stride, padding, dilation, groups)
        return x if bias is None else x + _by_channel(bias, x)

    def _convolve(
        self,
        x: Array,
        weight: Array,
        stride: list[int],
        padding: list[int],
        dilation: list[int],
        groups: int,
    ) -> Array:
        """Convolve by one matrix product for each image and group, of its patches and kernels."""
        sides = x.ndim - 2
        if any(padding):
            x = np.pad(x, [(0, 0), (0, 0), *zip(padding, padding, strict=True)])
        reach = [(size - 1) * gap + 1 for size, gap in zip(weight.shape[2:], dilation, strict=True)]
        windows: Array = sliding_window_view(x, reach, tuple(range(2, x.ndim)))
        windows = windows[(..., *(slice(None, None, step) for step in (*stride, *dilation)))]
        places = windows.shape[2 : 2 + sides]
        patches = windows.transpose(0, 1, *range(2 + sides, windows.ndim), *range(2, 2 + sides))
        patches = np.ascontiguousarray(patches).reshape(len(x), groups, -1, math.prod(places))
        kernels = weight.reshape(groups, len(weight) // groups, -1)
        return (kernels @ patches).reshape(len(x), len(weight), *places)

    def _pooled(self, x: Array, kernel: Any, stride: Any, padding: Any, fill: float) -> list[Array]:
        """List what each place of a pool's window sees, as the window moves."""
        (high, wide), (top, left) = _each(kernel, 2), _each(padding, 2)
        down, across = _each(stride or kernel, 2)
        if top or left:
            x = self.op_constant_pad_nd(x, [left, left, top, top], fill)
        rows, columns = x.shape[-2] - high + 1, x.shape[-1] - wide + 1
        places = itertools.product(range(high), range(wide))
        return [x[..., i : i + rows : down, j : j + columns : across] for i, j in places]

    def op_max_pool2d_with_indices(
        self, x: Array, kernel_size: Any, stride: Any = None, padding: Any = 0
    ) -> tuple[Array]:
        seen = self._pooled(x, kernel_size, stride, padding, -math.inf)
        return (reduce(lambda best, other: self.xp.where(other > best, other, best), seen),)

    def op_avg_pool2d(
        self, x: Array, kernel_size: Any, stride: Any = None, padding: Any = 0
    ) -> Array:
        seen = self._pooled(x, kernel_size, stride, padding, 0)
        return reduce(operator.add, seen) / len(seen)

    def op_adaptive_avg_pool2d(self, x: Array, output_size: list[int]) -> Array:
        for dim, count in zip((-2, -1), output_size, strict=True):
            size = x.shape[dim]
            ends = [(n * size // count, -(-(n + 1) * size // count)) for n in range(count)]
            cells = [self.op_mean(self.op_slice(x, dim, *each), dim, True) for each in ends]
            x = self.op_cat(cells, dim)
        return x

    def _standardised(self, x: Array, dims: list[int], eps: float) -> Array:
        x = x - self.op_mean(x, dims, True)
        return x / self.xp.sqrt(self.op_mean(x * x, dims, True) + eps)

    def op_native_layer_norm(
        self, x: Array, shape: list[int], weight: Array, bias: Array, eps: float
    ) -> tuple[Array]:
        return (_affine(self._standardised(x, list(range(-len(shape), 0)), eps), weight, bias),)

    def op_native_group_norm(
        self,
        x: Array,
        weight: Array,
        bias: Array,
        rows: int,
        _: int,
        __: int,
        groups: int,
        eps: float,
    ) -> tuple[Array]:
        x = self._standardised(x.reshape(rows, groups, -1), [-1], eps).reshape(x.shape)
        return (_affine(x, _by_channel(weight, x), _by_channel(bias, x)),)

    def op_native_batch_norm_legit_no_training(
        self, x: Array, weight: Array, bias: Array, mean: Array, var: Array, _: float, eps: float
    ) -> tuple[Array]:
        weight, bias, mean, var = map(partial(_by_channel, like=x), (weight, bias, mean, var))
        return (_affine((x - mean) / self.xp.sqrt(var + eps), weight, bias),)


class JaxOperations(Operations):
    """The same operations for a learner, where whole batches are multiplied at once."""

    xp = jnp

    def op_frozen(self, x: Array) -> Array:
        return jax.lax.stop_gradient(x)

    def op_relu(self, x: Array) -> Array:
        return jax.nn.relu(x)

    def op_erf(self, x: Array) -> Array:
        return jax.lax.erf(x)

    def op_mm(self, x: Array, weight: Array) -> Array:
        return x @ weight

    op_bmm = op_mm

    def _in_order(self, x: Array) -> Array:
        return x

    def _convolve(
        self,
        x: Array,
        weight: Array,
        stride: list[int],
        padding: list[int],
        dilation: list[int],
        groups: int,
    ) -> Array:
        if x.ndim == 4 and groups == 1:
            images, kernel = x.transpose(0, 2, 3, 1), weight.transpose(2, 3, 1, 0)
            return convolve(images, kernel, stride, padding, dilation).transpose(0, 3, 1, 2)
        sides = list(zip(padding, padding, strict=True))
        return jax.lax.conv_general_dilated(
            x, weight, stride, sides, rhs_dilation=dilation, feature_group_count=groups
        )


def _each(sizes: int | list[int], count: int) -> list[int]:
    """Give each of `count` sides its size, where one may stand for all."""
    listed: list[int] = np.broadcast_to(sizes, count).tolist()
    return listed


def _by_channel(vector: Array, like: Array) -> Array:
    return None if vector is None else vector.reshape(-1, *[1] * (like.ndim - 2))


def _affine(x: Array, weight: Array, bias: Array) -> Array:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias
