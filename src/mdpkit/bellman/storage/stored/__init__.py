"""The operator of a stored model, on CPU threads."""
