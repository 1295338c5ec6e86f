"""From runs to answers: comparing, racing and sweeping. Nothing here imports torch."""
