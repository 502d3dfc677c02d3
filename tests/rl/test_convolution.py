import jax
import numpy as np
import pytest

from roving.rl._math.convolution import convolve, multiply, multiply_columns


@pytest.mark.parametrize(
    ("stride", "padding", "dilation"),
    [((4, 4), (0, 0), (1, 1)), ((2, 3), (1, 3), (2, 1)), ((2, 1), (0, 2), (1, 3))],
)
def test_its_gradients_are_those_that_jax_derives(stride, padding, dilation):
    rng = np.random.default_rng(0)
    images, kernel = (rng.normal(size=s).astype("f4") for s in ((2, 10, 12, 3), (3, 2, 3, 4)))

    def plain(x, weight, *_):
        sides, layout = [(each, each) for each in padding], ("NHWC", "HWIO", "NHWC")
        return jax.lax.conv_general_dilated(x, weight, stride, sides, None, dilation, layout)

    def gradients(function):
        def loss(x, weight):
            return (function(x, weight, stride, padding, dilation) ** 2).sum()

        return jax.jit(jax.grad(loss, (0, 1)))(images, kernel)

    for ours, theirs in zip(gradients(convolve), gradients(plain), strict=True):
        assert np.allclose(ours, theirs, atol=1e-3)


@pytest.mark.parametrize(
    ("ours", "shape"),
    [(multiply, (3, 3, 3)), (lambda x, weight: multiply_columns(weight, x.T).T, (5, 3))],
)
def test_a_product_has_the_plain_ones_derivatives_forwards_and_backwards(ours, shape):
    rng = np.random.default_rng(0)
    given = rng.standard_normal(shape, np.float32), rng.standard_normal((2, 3), np.float32)

    def derivatives(product):
        gradient = jax.grad(lambda *each: jax.numpy.sin(product(*each)).sum(), (0, 1))
        return jax.tree.leaves(jax.jit(lambda: jax.jvp(gradient, given, given))())

    for own, plain in zip(
        derivatives(ours), derivatives(lambda x, weight: x @ weight.T), strict=True
    ):
        np.testing.assert_allclose(own, plain, rtol=1e-4, atol=1e-5)
