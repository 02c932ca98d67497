"""Network ports: polling them, judging them, and what their drivers log."""
