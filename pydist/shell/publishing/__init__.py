"""Publishes a trainer's weights as versions, in a folder or an object store."""
