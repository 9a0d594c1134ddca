"""Passes that turn an importer's module into one that layout and precision rules can read."""
