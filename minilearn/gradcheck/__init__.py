"""Hand-derived gradients, finite differences, and the diagnosis of their disagreements."""
