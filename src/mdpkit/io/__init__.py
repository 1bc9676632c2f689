"""Models from files, and results to them."""
