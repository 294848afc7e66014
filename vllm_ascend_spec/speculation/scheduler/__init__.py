"""How many tokens to draft. One scheduler decides, so all ranks do alike."""
