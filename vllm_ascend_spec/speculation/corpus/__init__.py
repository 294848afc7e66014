"""The operator's corpus: text that is loaded at start-up, and drafts for every request."""
