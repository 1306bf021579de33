"""The architectures that pydist knows by a table, as plain data.

`roles.py` lists the *roles*: the parts that a decoder is made of, such as "q" or "router". A table
gives each of an architecture's modules its role, and the shapes and the engines' layouts follow
from that. `builtin.py` has the tables. To add an architecture, add an entry to `BUILTIN` there.
"""
