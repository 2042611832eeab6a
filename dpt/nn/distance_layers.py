"""Distances and angles between rows, as layers."""

from dpt.nn.stateless import FunctionLayer
from dpt.ops import distances, margin_losses


class CosineSimilarity(FunctionLayer, function=distances.cosine_similarity):
    """A layer that gives the cosine between two inputs. See `functional.cosine_similarity`.

    Example:
        >>> nn.CosineSimilarity()([[1.0, 0.0]], [[-3.0, 0.0]]).tolist()
        [-1.0]
    """


class PairwiseDistance(FunctionLayer, function=margin_losses.pairwise_distance):
    """A layer that gives the distance between matching rows. See `functional.pairwise_distance`.

    Example:
        >>> nn.PairwiseDistance(1, epsilon=0)([[0.0, 0.0]], [[3.0, 4.0]]).tolist()
        [7.0]
    """
