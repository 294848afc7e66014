"""The KV cache: its layout, its new blocks, and the blocks that a rested drafter has missed."""
