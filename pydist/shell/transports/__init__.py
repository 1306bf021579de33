"""The ways in which bytes get from one process to another, a file for each."""
