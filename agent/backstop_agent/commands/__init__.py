"""The work behind the commands `scan`, `clear`, `fence` and `drill`. The running agent uses none of it."""
