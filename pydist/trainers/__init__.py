"""Switches training frameworks to pydist. Each has a file, and only that imports it."""
