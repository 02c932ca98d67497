"""What `doctor`, `status`, `explain` and `drill` say, as values."""
