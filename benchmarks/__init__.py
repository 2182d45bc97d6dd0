"""Benchmarks: `python -m benchmarks SLIDE`. docs/performance.md has the method and the figures."""
