"""`speedrun check-gpu`: its parts, the runs that they make, and the processes that carry those out."""
