"""Benchmarks. Run each as a script."""
