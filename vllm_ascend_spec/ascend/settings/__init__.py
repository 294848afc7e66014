"""Resolves and checks the settings at start-up, on our own device."""
