"""Ways to get a new candidate policy from the best one so far."""
