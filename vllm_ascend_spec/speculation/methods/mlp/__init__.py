"""IBM's MLP speculator: one small stage for each draft token."""
