"""Moved."""

from pydist.core.planning.schedule import STAGING_BYTES as STAGING_BYTES  # SHIM
from pydist.core.planning.schedule import RankStreams as Both  # noqa: F401  # SHIM
from pydist.core.planning.schedule import RoutedStreams as Routed  # noqa: F401  # SHIM
from pydist.core.planning.schedule import Schedule as Pace  # noqa: F401  # SHIM
from pydist.core.planning.schedule import StagingBudget as Budget  # noqa: F401  # SHIM
from pydist.core.planning.schedule import StagingDemand as Demand  # noqa: F401  # SHIM
from pydist.core.planning.schedule import Timetable as Timetable  # SHIM
from pydist.core.planning.schedule import common_fit as common_fit  # SHIM
from pydist.core.planning.schedule import first_fit as first_fit  # SHIM
from pydist.core.planning.schedule import schedule_for as pace_for  # noqa: F401  # SHIM
