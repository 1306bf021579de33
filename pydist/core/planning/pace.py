"""Moved."""

from pydist.core.planning.schedule import STAGING_BYTES as STAGING_BYTES  # SHIM
from pydist.core.planning.schedule import Both as Both  # SHIM
from pydist.core.planning.schedule import Budget as Budget  # SHIM
from pydist.core.planning.schedule import Demand as Demand  # SHIM
from pydist.core.planning.schedule import Pace as Pace  # SHIM
from pydist.core.planning.schedule import Routed as Routed  # SHIM
from pydist.core.planning.schedule import Timetable as Timetable  # SHIM
from pydist.core.planning.schedule import common_fit as common_fit  # SHIM
from pydist.core.planning.schedule import first_fit as first_fit  # SHIM
from pydist.core.planning.schedule import pace_for as pace_for  # SHIM
