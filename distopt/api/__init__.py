"""The entry points: from what the user gives to a job for the driver, and back."""
