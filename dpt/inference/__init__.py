"""Runs saved models, without the code that trained them."""

from dpt.inference.format import ModelError
from dpt.inference.predictor import Config, Predictor, create_predictor

__all__ = ["Config", "ModelError", "Predictor", "create_predictor"]
