"""Timing, autotuning and plots: `tilegrad-bench`."""
