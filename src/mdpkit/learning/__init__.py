"""Learning from samples: Q-learning by Watkins' rule and by the enhanced one, with tables or with features."""
