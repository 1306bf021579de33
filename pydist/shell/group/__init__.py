"""How processes meet and agree. Nothing here knows a plan."""
