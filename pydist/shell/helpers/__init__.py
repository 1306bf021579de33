"""What training scripts repeat. Nothing here knows a plan."""
