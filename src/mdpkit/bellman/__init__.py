"""The Bellman operator, the linear solves of a fixed policy, and the certificate."""
