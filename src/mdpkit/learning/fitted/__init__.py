"""Learning with features from kept samples, on states that are real-valued or too many to list."""
