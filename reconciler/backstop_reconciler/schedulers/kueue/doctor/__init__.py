"""The doctor's checks for Kueue."""
