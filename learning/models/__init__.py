"""Architectures."""

from .base import Blueprint, Classifier, Model
from .quick_cnn import QuickCnn
from .small_cnn import SmallCnn

__all__ = ["Blueprint", "Classifier", "Model", "QuickCnn", "SmallCnn"]
