"""Plans how many tokens to draft. One scheduler decides, so all of its ranks do the same."""
