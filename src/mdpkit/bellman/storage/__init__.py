"""Where a model's transitions live: stored, recomputed from its functions, or shared out among ranks."""
