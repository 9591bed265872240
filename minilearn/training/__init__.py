"""The one training loop, with its history, metrics and callbacks."""
