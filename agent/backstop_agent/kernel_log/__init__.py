"""The kernel log: reading it, finding each message in it, and what a message means."""
