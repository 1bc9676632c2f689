"""What is optimised: a discounted sum, a total, a long-run average, or a sum over a horizon."""
