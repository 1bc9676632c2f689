"""The operator whose vectors and transitions are on a GPU. Its backups are the CPU's own loops, a state to a thread."""
