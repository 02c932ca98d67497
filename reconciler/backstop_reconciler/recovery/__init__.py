"""What all schedulers share: which jobs a fault broke, which we may move, and a recovery's phases."""
