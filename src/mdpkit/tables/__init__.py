"""Models from tables in memory: transitions with their probabilities, and logs."""
