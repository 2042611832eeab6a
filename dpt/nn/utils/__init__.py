"""Functions that work on a model's parameters and gradients as a whole."""

from dpt.nn.utils.clipping import clip_grad_norm_, clip_grad_value_
from dpt.nn.utils.reparametrization import remove_weight_norm, spectral_norm, weight_norm
from dpt.nn.utils.vectors import parameters_to_vector, vector_to_parameters

__all__ = [
    "clip_grad_norm_",
    "clip_grad_value_",
    "parameters_to_vector",
    "remove_weight_norm",
    "spectral_norm",
    "vector_to_parameters",
    "weight_norm",
]
