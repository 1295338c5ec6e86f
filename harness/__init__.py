"""Run machinery: config loading, ranks, the clock, the run folder, checkpoints, logging and statistics."""
