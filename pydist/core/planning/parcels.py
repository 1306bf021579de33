"""Moved."""

from pydist.core.planning.pages import Entry as Entry  # SHIM
from pydist.core.planning.pages import Parcel as Parcel  # SHIM
from pydist.core.planning.pages import most_bytes as most_bytes  # SHIM
from pydist.core.planning.pages import parcels_in as parcels_in  # SHIM
