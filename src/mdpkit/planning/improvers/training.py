"""Fit a neural network to targets by stochastic gradients, with the steps of Adam (Kingma and Ba, 2015)."""

import math

import numpy as np

from mdpkit.features.layers import FIRST_OUT, SECOND, SECOND_BIAS, SECOND_OUT, SIZES, Layers, forward, output, read_part
from mdpkit.features.neural import Network
from mdpkit.runtime.jit import Array, Floats, Ints, inlined, kernel
from mdpkit.runtime.lanes import WIDTH, Lanes, filled, load, plus_product, plus_rows, store, where_positive, zero_rows

# Only the quality of the fit, and speed, rest on these.
_RATE, _RARE_RATE = 1.5e-3, 4.5e-3  # the second is for the rows of levels and places, of which a point meets few
_SMALLEST_BATCH, _ROWS_PER_POINT = 64, 12  # a step visits all rows, which should cost less than its batch
_MEAN_MEMORY, _SQUARE_MEMORY = 0.9, 0.998  # of the gradients
_OUTLYING = 2  # mean errors, beyond which an error pulls no harder (Huber's loss)
_RESCALING = 0.2  # of the way to the targets' mean size, in each call
_FLOOR = 1e-12  # under the gradients, lest their means decay into subnormal numbers, which are slow


class Trainer:
    """The fit is `scale` times the network's output. The scale follows the targets, so that they may be of any size."""

    def __init__(self, network: Network) -> None:
        self.network, self.scale = network, 0.0
        """The weights change in place."""
        self.average = network.copy()
        """Of the weights over roughly the last tenth of the training. It is far less noisy than the latest."""
        self._layers, rows = network.layers(), len(network.weights)
        self._moments = zero_rows(rows), zero_rows(rows), zero_rows(rows)
        self._rates = np.where(np.arange(rows) < SIZES + len(network.parts), _RATE, _RARE_RATE)
        self._batch = max(_SMALLEST_BATCH, rows // _ROWS_PER_POINT)
        self._error, self._steps, self._calls = 1.0, 0, 0

    def values(self, points: Floats) -> Floats:
        outputs = np.empty(len(points))
        _outputs(self._layers, points, outputs)
        return self.scale * outputs

    def train(self, points: Floats, targets: Floats, count: int, rng: np.random.Generator) -> None:
        """On so many of the points, drawn at random."""
        if size := float(np.abs(targets).mean()):
            self._rescale(self.scale * (size / self.scale) ** _RESCALING if self.scale else size)
            batches = rng.integers(len(points), size=(math.ceil(count / self._batch), self._batch))
            weights, scaled, most = self.network.weights, targets / self.scale, _OUTLYING * self._error
            arguments = weights, self._moments, self._rates, self._steps, zero_rows(WIDTH + 1)
            self._error = _descend(self._layers, points, scaled, batches, most, *arguments)
            self._steps, self._calls = self._steps + len(batches), self._calls + 1
            self.average.weights[:] += (weights - self.average.weights) / (1 + self._calls / 10)

    def forget(self) -> None:
        """Its output goes back to 0, and its hidden layers keep what they have learnt of the model."""
        self.network.weights[[FIRST_OUT, SECOND_OUT]] = 0
        self.average, self.scale, self._error, self._calls = self.network.copy(), 0.0, 1.0, 0

    def _rescale(self, scale: float) -> None:
        """The fit stays as it is (van Hasselt and others, 2016)."""
        for network in (self.network, self.average):
            network.weights[[FIRST_OUT, SECOND_OUT]] *= self.scale / scale
        self.scale = scale


@kernel
def _outputs(layers: Layers, points: Floats, out: Floats) -> None:
    for i in range(len(points)):
        out[i] = output(layers, points[i])


@kernel
def _descend(
    layers: Layers,
    points: Floats,
    targets: Floats,
    batches: Ints,
    most: float,
    weights: Array,
    moments: tuple[Array, Array, Array],
    rates: Floats,
    steps: int,
    room: Array,
) -> float:
    """Returns the mean absolute error. `weights` are those of the layers, and `steps` have been taken before."""
    errors = 0.0
    for batch in range(len(batches)):
        _transpose(weights, room)
        for i in batches[batch]:
            first, second, value = forward(layers, points[i])
            errors += abs(value - targets[i])
            _add_gradient(layers, points[i], first, second, min(max(value - targets[i], -most), most), room, moments[0])
        _step(weights, moments, rates, steps + batch + 1)
    return errors / batches.size


@kernel
def _transpose(weights: Array, room: Array) -> None:
    """The second layer's weights, as `_add_gradient` needs them."""
    for i in range(WIDTH):
        for j in range(WIDTH):
            room[i, j] = weights[SECOND + j, i]


@inlined
def _add(matrix: Array, row: int, factor: float, lanes: Lanes) -> None:
    store(matrix, row, plus_product(load(matrix, row), filled(factor), lanes))


@inlined
def _add_gradient(
    layers: Layers, x: Floats, first: Lanes, second: Lanes, error: float, room: Array, sums: Array
) -> None:
    """`error` times that of the output. `room` has one row to spare."""
    weights, zero = layers.weights, filled(0)
    _add(sums, FIRST_OUT, error, first)
    _add(sums, SECOND_OUT, error, second)

    back = where_positive(second, plus_product(zero, filled(error), load(weights, SECOND_OUT)))
    _add(sums, SECOND_BIAS, 1, back)
    store(room, WIDTH, first)
    for unit in range(WIDTH):
        _add(sums, SECOND + unit, room[WIDTH, unit], back)

    back = where_positive(first, plus_rows(room, 0, back, plus_product(zero, filled(error), load(weights, FIRST_OUT))))
    place = layers.ints[0]
    for axis in range(len(x)):
        size, row, further = read_part(layers, axis, x[axis])
        _add(sums, SIZES + axis, size, back)
        _add(sums, row, 1, back)
        place += further
    _add(sums, place, 1, back)


@inlined
def _step(weights: Array, moments: tuple[Array, Array, Array], rates: Floats, number: int) -> None:
    """It uses up the sums of gradients."""
    single = np.float32
    sums, means, squares = moments
    unbiased = math.sqrt(1 - _SQUARE_MEMORY**number) / (1 - _MEAN_MEMORY**number)
    for row in range(len(weights)):
        rate = single(unbiased * rates[row])
        for j in range(weights.shape[1]):
            gradient, sums[row, j] = sums[row, j] + single(_FLOOR), 0
            means[row, j] += single(1 - _MEAN_MEMORY) * (gradient - means[row, j])
            squares[row, j] += single(1 - _SQUARE_MEMORY) * (gradient * gradient - squares[row, j])
            weights[row, j] -= rate * means[row, j] / (np.sqrt(squares[row, j]) + single(1e-6))
