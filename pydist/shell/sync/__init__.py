"""Reshards between processes: finds layouts, sets links up, runs and verifies."""
