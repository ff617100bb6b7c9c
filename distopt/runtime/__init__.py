"""Where workers run: Ray clusters, placement, actors and their faults. Only this imports Ray."""
