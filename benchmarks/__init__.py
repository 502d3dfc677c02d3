"""Roving against its peers. Run `make bench`, or `python -m benchmarks [SUITE...]`."""
