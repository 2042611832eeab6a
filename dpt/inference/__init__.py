"""Runs saved models, without the code that trained them."""

from dpt.inference.predictor import Config, Predictor, create_predictor
from dpt.static.models.format import ModelError

__all__ = ["Config", "ModelError", "Predictor", "create_predictor"]
