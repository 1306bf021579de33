"""Runs one rank's rounds of copies. What carries bytes between ranks is handed in."""
