"""Resolves and checks the settings at start-up, when the device is ours."""
