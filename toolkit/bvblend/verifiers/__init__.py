"""Rewards: the built-in verifiers, users' own functions, and their weighted sum."""
