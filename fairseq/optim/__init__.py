"""The optimizer, learning-rate schedules and loss scaling."""
