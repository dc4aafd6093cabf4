"""``omni-predict``: every task's result for an image, from one model."""

from .predictor import OmniPredictor

__all__ = ['OmniPredictor']
