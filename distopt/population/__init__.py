"""The verbs that algorithms speak, the rows that actors hold, and random streams."""
