"""Multi-token prediction (MTP): a layer of the target's own checkpoint drafts."""
