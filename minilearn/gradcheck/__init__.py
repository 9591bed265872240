"""Gradient checks: autograd, hand-derived gradients and finite differences, held to one another.

Start at `check`, which turns what the user passes into a `compare.FunctionUnderTest`. `compare`
measures it with `differences`, and `report` names the mistakes. Only `models` knows the core.
"""
