"""The config schema and the recipes."""
