"""The coordinator: generations, budgets and schedules, on scalars and without Ray."""
