"""Moved."""

from pydist.core.planning.pages import PagePatch as Entry  # noqa: F401  # SHIM
from pydist.core.planning.pages import Parcel as Parcel  # SHIM
from pydist.core.planning.pages import most_parcel_bytes as most_bytes  # noqa: F401  # SHIM
from pydist.core.planning.pages import parcels_in as parcels_in  # SHIM
