"""A model whose states are shared out among MPI ranks."""
