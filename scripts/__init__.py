"""The commands of `speedrun`, one a file."""
