"""DFlash, DFlash2 and DSpark: one forward pass drafts a whole block of tokens."""
