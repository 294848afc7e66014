"""The KV cache: its groups, its new blocks, what a rested drafter missed, and recurrent states."""
