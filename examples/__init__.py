"""Runnable examples. Start them from the repository root, as in `python -m examples.quickstart`."""
