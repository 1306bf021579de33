"""The layouts that belong to no engine, a file for each."""
