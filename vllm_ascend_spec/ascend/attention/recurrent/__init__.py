"""The gated delta net of Qwen3.5 and Qwen3-Next: its layer, its state, and prefix caching."""
