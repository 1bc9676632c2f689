"""mdpkit's own .npz file."""
