"""The benchmarks of `speedrun bench`, one a file. They come with a checkout, and are not in the wheel."""
