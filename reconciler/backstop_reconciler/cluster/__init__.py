"""All that talks to the API server: watches, lists, the Lease, and the one writer."""
