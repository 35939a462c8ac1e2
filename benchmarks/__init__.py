"""Timings against baselines. Run one with `python -m benchmarks.NAME`; the package is not installed."""
