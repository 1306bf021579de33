"""The built-in tables, as plain data. A new one is a file here and an entry in `builtin`."""
