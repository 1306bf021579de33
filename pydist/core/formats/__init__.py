"""Text and files from outside, as data. Nothing here opens a file."""
