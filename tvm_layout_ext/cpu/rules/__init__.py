"""One dlight ScheduleRule per file."""
