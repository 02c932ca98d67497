"""The node agent: readings become health, and health becomes a fence, an annotation and a report."""
