"""Benchmarks of every public op beside its peers: `python -m benchmarks --help`."""
