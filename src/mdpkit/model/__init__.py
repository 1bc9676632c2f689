"""Models, their labels, and the checks made at the door."""
