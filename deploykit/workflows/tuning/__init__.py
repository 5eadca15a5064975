"""What `tune` is made of: tasks, the search, devices that measure, and the final choice."""
