"""Reads and sets the state of optimizers, generators and other objects, on one rank."""
