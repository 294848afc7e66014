"""What a trainer does to an engine between rollouts: it reloads weights, and puts it to sleep."""
