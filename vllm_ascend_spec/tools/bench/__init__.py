"""Times set-ups against each other, for `bench` and for benchmarks/."""
