"""Gradient checks: autograd, hand-derived gradients and finite differences, held to one another.

Start at `check`. `adapters` turns what the user passes into a `FunctionUnderTest`,
`compare` measures it with `differences`, and `report` names the mistakes.
"""
