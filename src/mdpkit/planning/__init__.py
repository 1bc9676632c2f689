"""`approximate`: a search for a good policy, in which a few improvers propose and simulation chooses."""
