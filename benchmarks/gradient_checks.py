"""Three gradient checkers on the same cases: python -m benchmarks.gradient_checks

Each is given the same NumPy function and gradient, at its default steps and tolerances. The
first cases are the test suite's, which our checker is required to pass. The second are drawn at
random, and no test holds it to them.
"""

import time
import warnings
from functools import partial
from itertools import pairwise

import numpy as np
import torch
from autograd.extend import defvjp, primitive
from autograd.test_util import check_grads

import minilearn as ml
from benchmarks.common import best_times, print_header, print_row
from tests.gradcheck.cases import AWKWARD, MISTAKES, Case

DRAWS = 21  # check_grads tests one random direction, so it is judged by its usual answer


def ours(case):
    return ml.check_gradients(case.function, case.gradient, at=case.at).passed


def by_torch(case):
    class Wrapped(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.x = x.detach().numpy().copy()
            return torch.tensor(case.function(context.x))

        @staticmethod
        def backward(context, g):
            return g * torch.tensor(case.gradient(context.x))

    try:
        return torch.autograd.gradcheck(Wrapped.apply, torch.tensor(case.at, requires_grad=True))
    except RuntimeError:
        return False


def by_autograd(case):
    function = primitive(lambda x: case.function(x))
    defvjp(function, lambda ans, x: lambda g: g * case.gradient(x))
    try:  # its default modes and order would also ask for rules that the cases do not have
        check_grads(function, modes=["rev"], order=1)(case.at)
    except AssertionError:
        return False
    return True


ACTIVATIONS = [
    (np.tanh, lambda z: 1 - np.tanh(z) ** 2),
    (np.sin, np.cos),
    (np.arcsinh, lambda z: 1 / np.hypot(1, z)),
    (lambda z: np.maximum(z, 0.1 * z), lambda z: np.where(z > 0, 1, 0.1)),
    (lambda z: np.logaddexp(0, z), lambda z: np.exp(-np.logaddexp(0, -z))),
]


def random_network(seed, error):
    """Up to four layers, in random units. One unit's derivative is off by the fraction `error`."""
    rng = np.random.default_rng(seed)
    width, depth = rng.integers(2, 9), rng.integers(1, 5)
    unit, scale = 10 ** rng.uniform(-3, 3, width), 10 ** rng.uniform(-6, 6)
    weights = rng.normal(size=(depth, width, width)) / width**0.5
    activations = [ACTIVATIONS[i] for i in rng.integers(len(ACTIVATIONS), size=depth)]
    factors = np.ones((depth, width))
    factors[rng.integers(depth), rng.integers(width)] += error

    def value_and_gradient(x):
        h, jacobian = x / unit, np.diag(1 / unit)
        for W, (function, slope), factor in zip(weights, activations, factors):
            h, jacobian = function(W @ h), (factor * slope(W @ h))[:, None] * (W @ jacobian)
        return scale * h.sum(), scale * jacobian.sum(axis=0)

    at = rng.normal(size=width) * unit
    return Case(lambda x: value_and_gradient(x)[0], lambda x: value_and_gradient(x)[1], at)


def compare(heading, mistakes, correct):
    cases = mistakes | correct
    print_header(
        heading,
        f"mistakes missed, of {len(mistakes)}",
        f"false alarms, of {len(correct)}",
        "median time",
    )
    for title, check, draws in (
        ("`check_gradients`", ours, 1),
        ("`torch.autograd.gradcheck`", by_torch, 1),
        ("autograd's `check_grads`", by_autograd, DRAWS),
    ):
        wrong, times = [], []
        for name, case in cases.items():
            start = time.perf_counter()
            passed = sum(check(case) for _ in range(draws)) > draws / 2
            times.append((time.perf_counter() - start) / draws)
            wrong += [name] * (passed == (name in mistakes))
        missed = sum(name in mistakes for name in wrong)
        print_row(title, missed, len(wrong) - missed, f"{np.median(times) * 1e3:.2g} ms")


def large_models():
    rng = np.random.default_rng(0)
    print_header("`check_gradients` on a network", "parameters", "rows", "time")
    for title, widths, rows in (
        ("wide", [400, 250], 256),
        ("30 layers", [10] + [4] * 30, 100),
        ("300 layers", [10] + [4] * 300, 100),
        ("many rows", [10, 8], 200_000),
    ):
        layers = [m for pair in pairwise(widths) for m in (ml.Linear(*pair, rng=rng), ml.Tanh())]
        model = ml.Sequential(*layers, ml.Linear(widths[-1], 1, rng=rng), ml.Sigmoid())
        X, y = rng.normal(size=(rows, widths[0])), rng.integers(0, 2, rows)
        objective = ml.Objective(model, ml.BCELoss(), X, y)
        (seconds,) = best_times({"": partial(ml.assert_gradients, objective)}, rounds=2).values()
        print_row(title, f"{len(objective.vector()):,}", f"{rows:,}", f"{seconds:.1f} s")


if __name__ == "__main__":
    warnings.simplefilter("ignore")  # torch warns of float32, and NumPy of steps out of a domain
    np.random.seed(0)  # noqa: NPY002  # check_grads draws from the global generator
    compare("on cases chosen to be hard", MISTAKES, AWKWARD)
    compare(
        "on random networks",
        {f"wrong {seed}": random_network(seed, 10.0 ** -(seed % 3)) for seed in range(100)},
        {f"right {seed}": random_network(seed, 0) for seed in range(100, 200)},
    )
    large_models()
