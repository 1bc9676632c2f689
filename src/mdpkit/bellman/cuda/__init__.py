"""The operator of a stored model on an NVIDIA GPU, through CuPy."""
