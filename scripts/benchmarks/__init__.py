"""The benchmarks of `speedrun bench`, one a file."""
