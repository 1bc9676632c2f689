"""Estimating payoffs from observed decisions, by nested fixed-point maximum likelihood (Rust, 1987)."""
