"""Drafts the tokens that a request's grammar forces, or makes likely."""
