"""Fitting a network with one hidden layer. Fitting RBF units shares its optimizers and pruning."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy import optimize
from scipy.special import log_softmax

from leakmeter.model_extraction.fitting.linear import NormalizedLogits, append_bias_column
from leakmeter.models.surrogate.predictors import (
    Activation,
    LinkFunction,
    Network,
    apply_activation,
)
from leakmeter.runtime.executors import limit_native_threads
from leakmeter.stats.least_squares import solve_damped_system, solve_levenberg_marquardt

MAX_STUDENT_TRAINING_OPERATIONS = 4e10
"""The multiplications in the forward passes of one fit, which take a few seconds."""


def minimize_lbfgs(
    objective: Callable[[np.ndarray], tuple[float, np.ndarray]],
    initial: np.ndarray,
    max_steps: int,
    bounds: optimize.Bounds | None = None,
) -> np.ndarray:
    """Run L-BFGS from `initial` on `objective`, which returns a value and its gradient."""
    # NumPy and SciPy have separate thread pools, which only contend on small products.
    with limit_native_threads(1, "blas"):
        return optimize.minimize(
            objective,
            initial,
            jac=True,
            method="L-BFGS-B",
            bounds=bounds,
            options={"maxiter": max_steps, "ftol": 1e-12, "gtol": 1e-12},
        ).x


def compute_normal_equations(
    unit_jacobian: np.ndarray,
    activations: np.ndarray,
    output_weights: np.ndarray,
    errors: np.ndarray,
    shared_jacobian: np.ndarray | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Return JᵀJ and Jᵀr for outputs = [activations, 1] @ output_weights, without forming J.

    The parameter order is: per-unit parameters, `output_weights`, shared parameters.

    Args:
        unit_jacobian: By row and unit, the unit's derivative with respect to its parameters.
        activations: By row, the units' outputs.
        output_weights: By unit, the outgoing weights. The last row is the bias.
        errors: By row, each output's residual.
        shared_jacobian: By row and output, the derivative with respect to shared parameters.

    Returns:
        The Gram matrix JᵀJ and the gradient Jᵀr.
    """
    row_count, unit_count, unit_width = unit_jacobian.shape
    activations = append_bias_column(activations)
    weights, output_count = output_weights[:-1], output_weights.shape[1]
    flat_jacobian, unit_end = unit_jacobian.reshape(row_count, -1), unit_count * unit_width
    shared_jacobian = (
        np.empty((row_count, output_count, 0)) if shared_jacobian is None else shared_jacobian
    )
    output_end = unit_end + output_weights.size
    gram = np.empty((output_end + shared_jacobian.shape[2],) * 2)

    # The blocks of unit parameters and output weights factor into products over rows and outputs.
    blocks = (flat_jacobian.T @ flat_jacobian).reshape(
        unit_count, unit_width, unit_count, unit_width
    )
    blocks *= (weights @ weights.T)[:, None, :, None]
    gram[:unit_end, :unit_end] = blocks.reshape(unit_end, unit_end)
    cross_products = (flat_jacobian.T @ activations).reshape(unit_count, unit_width, -1, 1)
    cross_block = cross_products * weights[:, None, None]
    gram[:unit_end, unit_end:output_end] = cross_block.reshape(unit_end, -1)
    gram[unit_end:output_end, :unit_end] = gram[:unit_end, unit_end:output_end].T
    gram[unit_end:output_end, unit_end:output_end] = np.kron(
        activations.T @ activations, np.eye(output_count)
    )

    # One product with Jᵀ gives both the shared parameters' columns of JᵀJ and, last, Jᵀr.
    columns = np.concatenate([shared_jacobian, errors[:, :, None]], axis=2)
    unit_products = unit_jacobian.transpose(1, 2, 0) @ (weights @ columns).transpose(1, 0, 2)
    products = np.vstack([
        unit_products.reshape(unit_end, -1),
        (activations.T @ columns.reshape(row_count, -1)).reshape(output_weights.size, -1),
        np.tensordot(shared_jacobian, columns, ((0, 1), (0, 1))),
    ])  # fmt: skip
    gram[:, output_end:], gram[output_end:] = products[:, :-1], products[:, :-1].T
    return gram, products[:, -1]


def prune_hidden_units(
    activations: np.ndarray, targets: np.ndarray, tolerance: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of the units that backward elimination keeps, and their output weights.

    A unit is removed if that adds at most `tolerance` times the initial squared error.
    """
    activations = append_bias_column(activations)
    gram, products = activations.T @ activations, activations.T @ targets
    indices, ridge, max_cost = np.arange(len(gram)), 1e-12 * np.diag(gram) + 1e-30, None
    while True:
        inverse = solve_damped_system(
            gram[np.ix_(indices, indices)], ridge[indices], np.eye(len(indices))
        )
        output_weights = inverse @ products[indices]
        if max_cost is None:
            max_cost = tolerance * np.sum((activations @ output_weights - targets) ** 2) + 1e-12
        # The error that removing each unit would add. The last row is the bias, which stays.
        costs = (np.sum(output_weights**2, axis=1) / np.diag(inverse))[:-1]
        if len(costs) <= 1 or costs.min() > max_cost:
            return indices[:-1], output_weights
        indices = np.delete(indices, costs.argmin())


@dataclass(frozen=True)
class StudentNetwork:
    """A network with one hidden layer, during training.

    Attributes:
        hidden_weights: One row per unit. The last column is the bias.
        output_weights: One row per unit. The last row is the bias.
    """

    hidden_weights: np.ndarray
    output_weights: np.ndarray
    activation: Activation

    @property
    def parameter_vector(self) -> np.ndarray:
        """All weights as one vector, for the optimizers."""
        return np.concatenate([self.hidden_weights.ravel(), self.output_weights.ravel()])

    def with_parameters(self, parameters: np.ndarray) -> StudentNetwork:
        """Return a copy whose `parameter_vector` is `parameters`."""
        hidden_count = self.hidden_weights.size
        return StudentNetwork(
            parameters[:hidden_count].reshape(self.hidden_weights.shape),
            parameters[hidden_count:].reshape(self.output_weights.shape),
            self.activation,
        )

    def compute_activations(self, inputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the hidden activations and their derivatives. `inputs` has a bias column."""
        return apply_activation(inputs @ self.hidden_weights.T, self.activation)

    def compute_outputs(self, activations: np.ndarray) -> np.ndarray:
        """Return the output layer's values for the hidden `activations`."""
        return activations @ self.output_weights[:-1] + self.output_weights[-1]

    def compute_mse(self, design: np.ndarray, targets: np.ndarray) -> float:
        """Return the mean squared error of the outputs for `design` from `targets`."""
        activations, _ = self.compute_activations(append_bias_column(design))
        return float(np.mean((self.compute_outputs(activations) - targets) ** 2))

    def to_surrogate(self, targets: NormalizedLogits, link: LinkFunction) -> Network:
        """Return the network that predicts the raw logits of `targets`."""
        weights, bias = targets.denormalize_output_layer(self.output_weights)
        input_weights = self.hidden_weights.T
        return Network(
            link, [input_weights[:-1], weights], [input_weights[-1], bias], self.activation
        )


def train_student(
    design: np.ndarray,
    targets: np.ndarray,
    rng: np.random.Generator,
    *,
    unit_count: int,
    activation: Activation,
    weight_decays: Sequence[float],
    use_cross_entropy: bool = False,
) -> StudentNetwork:
    """Train a new network by L-BFGS in single precision, within `MAX_STUDENT_TRAINING_OPERATIONS`.

    Args:
        design: The inputs.
        targets: The outputs to fit.
        rng: The source of the initial weights.
        unit_count: The number of hidden units.
        activation: Their activation function.
        weight_decays: The L2 penalty of each successive run. A large first one keeps units from
            fitting noise.
        use_cross_entropy: If true, `targets` are probabilities. Otherwise the loss is the squared
            error.

    Returns:
        The trained network.
    """
    inputs, targets = append_bias_column(design.astype(np.float32)), targets.astype(np.float32)
    student = StudentNetwork(
        hidden_weights=rng.normal(0, 0.5 / np.sqrt(inputs.shape[1]), (unit_count, inputs.shape[1])),
        output_weights=rng.normal(0, 0.05, (unit_count + 1, targets.shape[1])),
        activation=activation,
    )

    def compute_objective(weight_decay: float, parameters: np.ndarray) -> tuple[float, np.ndarray]:
        network = student.with_parameters(parameters.astype(np.float32))
        activations, derivatives = network.compute_activations(inputs)
        if use_cross_entropy:
            log_probabilities = log_softmax(network.compute_outputs(activations), axis=1)
            errors = np.exp(log_probabilities) - targets
            loss = -np.sum(targets * log_probabilities, dtype=float)
        else:
            errors = network.compute_outputs(activations) - targets
            loss = np.sum(errors**2, dtype=float) / 2
        hidden_gradient = ((errors @ network.output_weights[:-1].T) * derivatives).T @ inputs
        gradient = np.concatenate(
            [hidden_gradient.ravel(), (activations.T @ errors).ravel(), errors.sum(axis=0)]
        )
        return (
            loss + weight_decay * parameters @ parameters / 2,
            gradient + weight_decay * parameters,
        )

    parameters = student.parameter_vector
    # An activation function counts as 50 multiplications.
    operations_per_step = len(design) * (len(parameters) + 50 * unit_count)
    affordable_steps = MAX_STUDENT_TRAINING_OPERATIONS // (operations_per_step * len(weight_decays))
    max_steps = int(np.clip(affordable_steps, 30, 200 if use_cross_entropy else 600))
    for weight_decay in weight_decays:
        parameters = minimize_lbfgs(partial(compute_objective, weight_decay), parameters, max_steps)
    return student.with_parameters(parameters)


def fit_mlp_surrogate(
    design: np.ndarray, outputs: np.ndarray, *, unit_count: int, activation: Activation
) -> Network:
    """Fit a network by cross-entropy, which accepts one-hot labels and zero probabilities."""
    class_count = outputs.shape[1]
    student = train_student(
        design,
        outputs,
        np.random.default_rng(0),
        unit_count=unit_count,
        activation=activation,
        weight_decays=(0.3, 0.03, 0.003),
        use_cross_entropy=True,
    )
    identity = NormalizedLogits(outputs, np.eye(class_count), np.zeros(class_count))
    return student.to_surrogate(identity, "softmax")


def refine_student(
    student: StudentNetwork, design: np.ndarray, targets: np.ndarray, weight_decay: float
) -> StudentNetwork:
    """Prune redundant units, and run Levenberg-Marquardt, which is more precise than L-BFGS."""
    inputs = append_bias_column(design)
    indices, output_weights = prune_hidden_units(
        student.compute_activations(inputs)[0], targets, tolerance=0.1
    )
    student = StudentNetwork(student.hidden_weights[indices], output_weights, student.activation)

    def compute_residuals(parameters: np.ndarray) -> np.ndarray:
        network = student.with_parameters(parameters)
        return network.compute_outputs(network.compute_activations(inputs)[0]) - targets

    def build_normal_equations(
        parameters: np.ndarray, errors: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        network = student.with_parameters(parameters)
        activations, derivatives = network.compute_activations(inputs)
        return compute_normal_equations(
            derivatives[:, :, None] * inputs[:, None], activations, network.output_weights, errors
        )

    parameters, _ = solve_levenberg_marquardt(
        student.parameter_vector,
        compute_residuals,
        build_normal_equations,
        max_steps=20,
        weight_decay=weight_decay,
    )
    return student.with_parameters(parameters)
