"""What a policy does: simulated runs, and where it spends its time."""
