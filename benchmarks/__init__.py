"""Benchmarks, each run as a module from the repository's root."""
