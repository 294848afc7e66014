"""A smaller model of the target's family drafts."""
