"""How a live engine is updated: its states, and what a trainer tells it in which order."""
