"""A second model, after the records of modded-nanogpt's main track."""
