"""The self-test of an installation, and the networks and the baseline that it shares with the benchmarks."""
