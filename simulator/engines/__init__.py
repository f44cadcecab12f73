"""Where a run's clients and a study's runs are carried out: here, or on Ray."""

from .choice import Engine, Ray, choose_engine

__all__ = ["Engine", "Ray", "choose_engine"]
