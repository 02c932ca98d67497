"""Which borrowers are stopped to make room for a guaranteed job."""
