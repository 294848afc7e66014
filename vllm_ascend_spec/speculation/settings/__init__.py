"""Reads the speculative settings from wherever they were given, and checks them early."""
