"""Exact methods. Each is a generator of backups; the driver certifies them and decides when to stop."""
