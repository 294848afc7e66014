"""EAGLE and EAGLE-3: a one-layer head that continues the target's hidden states."""
