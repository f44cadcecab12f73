"""Cross-vetting: judge each agent's labels by a model that never saw that agent."""

from .defense import CrossVetting

__all__ = ["CrossVetting"]
