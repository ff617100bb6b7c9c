"""`compare`: algorithms side by side over seeds, with statistics and a report."""
