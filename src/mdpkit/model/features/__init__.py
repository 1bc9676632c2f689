"""Features of states, for approximating values by their weighted sum."""
