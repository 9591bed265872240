"""Twenty steps end where PyTorch's do. by_pytorch.py computed the numbers, with PyTorch."""

import numpy as np
import pytest

import minilearn as ml
from tests.helpers import flat, noisy_rows

X, y = noisy_rows(30, 2)
TOKENS = np.random.default_rng(0).integers(0, 4, (30, 2))
EXPECTED = {
    "clipping_with_accumulation": """
        2.227172836498 0.424475339812 1.935619063182 -1.547596265709 0.692097483266
        -0.454696658065 -2.091463774285 0.180364190407 -0.072338904504
    """,
    "adamw": """
        1.243982767907 0.005134511420 1.071582711596 -1.668769833608 0.087450804294
        -0.272391140750 -1.334252359359 0.954926563410 -0.008666419247
    """,
    "two_optimizers": """
        0.914347555392 0.301436597118 0.714306368813 -1.516634770672 0.517025327608
        0.306126577036 -0.923748614324 0.968904920342 0.044442154492
    """,
    "layer_norm": """
        0.334539787483 0.742613870261 0.420485754005 -1.321546955292 0.865548410149
        0.504571752576 -0.532869742599 0.649152454044 0.292454553577 0.345573054841
        0.025787854811 0.507076425364 -0.580044669431 -0.158708761661 -0.583294792922
        0.431070200605 -0.015510604151 -0.389105442368 -0.473908355866
    """,
    "embedding": """
        0.080791454667 -0.193612608189 -0.066889053425 -0.470687033776 0.936176188556
        -0.279525839930 -0.179046677930 1.492574818668 -0.275103626689 0.888756301216
        -0.705241210950 0.031676594016 -0.123225981955
    """,
    "pos_weight": """
        0.198937058897 -0.140171589162 0.275468732529 -0.903501009994 0.242580172843
        0.266677092649 -0.275195650853 0.750179086200 1.070256122769
    """,
    "class_weights": """
        0.655833240783 -0.591294687162 1.433100858128 -0.515739895967 0.226712903659
        0.337600199740 -0.877196464691 0.278117323110 1.007816406603
    """,
    "soft_labels": """
        0.846590570365 0.141934061750 0.509114779634 -0.551846213706 0.485970854137
        0.114448567002 -0.978780923556 0.356496028395 1.031022160183
    """,
    "rmsprop": """
        1.115817879284 0.224476507037 0.920483233747 -1.637949816761 0.272996575918
        -0.349792779435 -1.196849810063 1.006988199407 0.215794850510
    """,
}


def expected(name):
    return pytest.approx([float(word) for word in EXPECTED[name].split()], rel=0, abs=1e-10)


def started(*layers):
    model, rng = ml.Sequential(*layers), np.random.default_rng(1)
    model.set_parameters({name: rng.normal(size=p.shape) for name, p in model.parameters().items()})
    return model


class Flatten(ml.Module):
    def forward(self, x):
        return x.reshape(len(x), -1)


def network():
    return started(ml.Linear(2, 2), ml.Tanh(), ml.Linear(2, 1))


def normalised():
    return started(ml.Linear(2, 3), ml.LayerNorm(3), ml.Linear(3, 1))


def embedded():
    return started(ml.Embedding(4, 2), Flatten(), ml.Linear(4, 1))


def gradient_on(model, rows=slice(None)):
    return ml.value_and_gradient(lambda m: ml.BCEWithLogitsLoss()(m(X[rows]), y[rows]), model)[1]


CLASSES = noisy_rows(30, 2, classes=3)[1]
SOFT = np.random.default_rng(0).dirichlet([1, 1, 1], 30)
SEVERAL = np.random.default_rng(0).integers(0, 2, (30, 3))
WEIGHTS = [0.5, 2.0, 3.0]


def three_outputs():
    return started(ml.Linear(2, 3))


def in_two_batches(loss, labels, *link):
    """Ten epochs, so twenty steps."""
    model = ml.Sequential(*three_outputs(), *link)
    batches = [(X[:20], labels[:20]), (X[20:], labels[20:])]
    ml.Trainer(model, loss, ml.SGD(0.5)).fit(batches, epochs=10)
    return flat(model)


def fitted(model, optimizer, X=X):
    ml.Trainer(model, ml.BCEWithLogitsLoss(), optimizer).fit(X, y, epochs=20)
    return flat(model)


@pytest.mark.parametrize("by_optimizer", [False, True])
def test_clipping_with_accumulation(by_optimizer):
    model, optimizer = network(), ml.SGD(0.5, 0.9, max_norm=0.1 if by_optimizer else None)
    for _ in range(20):
        parts = [gradient_on(model, slice(part, None, 3)) for part in range(3)]
        total = {name: sum(part[name] for part in parts) for name in parts[0]}
        optimizer.apply(model, total if by_optimizer else ml.clip_gradient(total, max_norm=0.1))
    assert flat(model) == expected("clipping_with_accumulation")


def test_adamw():
    assert fitted(network(), ml.AdamW(0.05, weight_decay=0.1)) == expected("adamw")


def test_two_optimizers():
    model = network()
    optimizers = {"0.": ml.SGD(0.3, momentum=0.5, nesterov=True), "2.": ml.Adam(0.02)}
    for _ in range(20):
        gradient = gradient_on(model)
        for layer, optimizer in optimizers.items():
            optimizer.apply(model, {n: g for n, g in gradient.items() if n.startswith(layer)})
    assert flat(model) == expected("two_optimizers")


def test_layer_norm():
    assert fitted(normalised(), ml.SGD(0.1)) == expected("layer_norm")


def test_embedding():
    assert fitted(embedded(), ml.Adam(0.05), TOKENS) == expected("embedding")


def test_pos_weight():
    assert in_two_batches(ml.BCEWithLogitsLoss(WEIGHTS), SEVERAL) == expected("pos_weight")
    assert in_two_batches(ml.BCELoss(WEIGHTS), SEVERAL, ml.Sigmoid()) == expected("pos_weight")


@pytest.mark.parametrize(("name", "labels"), [("class_weights", CLASSES), ("soft_labels", SOFT)])
def test_class_weights_with_label_smoothing(name, labels):
    loss = ml.CrossEntropyLoss(WEIGHTS, label_smoothing=0.1)
    assert in_two_batches(loss, labels, ml.Softmax()) == expected(name)
    model, optimizer = ml.Sequential(*three_outputs(), ml.Softmax()), ml.SGD(0.5)
    for rows in [slice(20), slice(20, None)] * 10:
        gradient = ml.value_and_gradient(lambda m, r=rows: loss(m(X[r]), labels[r]), model)[1]
        optimizer.apply(model, gradient)
    assert flat(model) == expected(name)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_rmsprop_on_the_public_base(is_compiled):
    class RMSprop(ml.GradientOptimizer):
        static_graph = is_compiled

        def update(self, value, gradient, state, lr):
            square = 0.99 * state.get("square", 0.0) + 0.01 * gradient**2
            return value - lr * gradient / (np.sqrt(square) + 1e-8), {"square": square}

    trainer = ml.Trainer(network(), ml.BCEWithLogitsLoss(), RMSprop(0.01))
    trainer.fit([(X, y)], epochs=20)
    assert flat(trainer.model) == expected("rmsprop")
