"""What `status`, `explain` and `drill` say, as values."""
