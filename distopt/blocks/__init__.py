"""Block coordinate search: a network's layers, their bases, and the schedule of blocks."""
