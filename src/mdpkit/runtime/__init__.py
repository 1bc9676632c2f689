"""What every kernel needs: compilation, threads and the facts of float64."""
