"""What every method runs on: compilation, threads, memory, MPI, the LP solver and the facts of float64."""
