"""Guest mode: another platform keeps the device and its speculators, and we steer the length."""
