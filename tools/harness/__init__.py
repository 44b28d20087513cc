"""What the tests, the long trials and the benchmarks share."""
