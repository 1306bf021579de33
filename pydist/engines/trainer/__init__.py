"""The trainer's side: `connect_engines`, and what carries an update out."""
