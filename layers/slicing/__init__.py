"""Slices and their one-pass gradient."""
