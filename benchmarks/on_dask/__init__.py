"""Benchmarks on a dask.distributed cluster of two worker processes."""
