"""How quantized layers store their weights and compute."""
