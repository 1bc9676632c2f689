"""Methods that solve a model exactly. Each is a generator of backups; `solve` certifies them and decides when to stop."""
