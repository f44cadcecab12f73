"""Built-in scenarios and studies, and example scripts."""
