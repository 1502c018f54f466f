"""Runs any diagnostic along a fit. It knows none of them by name: each declares its needs and its tags."""
