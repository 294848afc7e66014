"""Draft tokens that are copied from text: n-gram, suffix decoding and predicted outputs."""
