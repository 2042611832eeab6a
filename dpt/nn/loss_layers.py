"""The margin and likelihood losses as layers."""

from dpt.nn.stateless import FunctionLayer
from dpt.ops import likelihood_losses, margin_losses


class MarginRankingLoss(FunctionLayer, function=margin_losses.margin_ranking_loss):
    """The loss of pairs of scores in the wrong order, as a layer.

    See `functional.margin_ranking_loss`.

    Example:
        >>> nn.MarginRankingLoss()([1.0], [3.0], [1]).item()
        2.0
    """


class HingeEmbeddingLoss(FunctionLayer, function=margin_losses.hinge_embedding_loss):
    """The loss of distances between pairs, as a layer.

    See `functional.hinge_embedding_loss`.

    Example:
        >>> nn.HingeEmbeddingLoss()([0.25], [-1]).item()
        0.75
    """


class SoftMarginLoss(FunctionLayer, function=margin_losses.soft_margin_loss):
    """The loss of scores whose labels are 1 or -1, as a layer.

    See `functional.soft_margin_loss`.

    Example:
        >>> nn.SoftMarginLoss()([-99.0], [1]).item()
        99.0
    """


class MultiLabelSoftMarginLoss(FunctionLayer, function=margin_losses.multi_label_soft_margin_loss):
    """The loss of samples that have several classes, as a layer.

    See `functional.multi_label_soft_margin_loss`.

    Example:
        >>> nn.MultiLabelSoftMarginLoss()([[-99.0, 99.0]], [[1, 1]]).item()
        49.5
    """


class MultiMarginLoss(FunctionLayer, function=margin_losses.multi_margin_loss):
    """The loss of wrong classes that come near the right one, as a layer.

    See `functional.multi_margin_loss`.

    Example:
        >>> nn.MultiMarginLoss()([[1.0, 2.0]], [0]).item()
        1.0
    """


class CosineEmbeddingLoss(FunctionLayer, function=margin_losses.cosine_embedding_loss):
    """The loss of angles between embeddings, as a layer.

    See `functional.cosine_embedding_loss`.

    Example:
        >>> nn.CosineEmbeddingLoss()([[1.0, 0.0]], [[0.0, 1.0]], [1]).item()
        1.0
    """


class TripletMarginLoss(FunctionLayer, function=margin_losses.triplet_margin_loss):
    """The loss of anchors, positives and negatives, as a layer.

    See `functional.triplet_margin_loss`.

    Example:
        >>> nn.TripletMarginLoss(epsilon=0)([[0.0]], [[2.0]], [[-1.0]]).item()
        2.0
    """


class TripletMarginWithDistanceLoss(
    FunctionLayer, function=margin_losses.triplet_margin_with_distance_loss
):
    """The loss of triplets, by any distance, as a layer.

    See `functional.triplet_margin_with_distance_loss`.

    Example:
        >>> nn.TripletMarginWithDistanceLoss(F.l1_loss)([[0.0]], [[2.0]], [[-1.0]]).item()
        2.0
    """


class PoissonNLLLoss(FunctionLayer, function=likelihood_losses.poisson_nll_loss):
    """The loss of predicted rates of counts, as a layer.

    See `functional.poisson_nll_loss`.

    Example:
        >>> nn.PoissonNLLLoss()([0.0], [3]).item()
        1.0
    """


class GaussianNLLLoss(FunctionLayer, function=likelihood_losses.gaussian_nll_loss):
    """The loss of predicted means and variances, as a layer.

    See `functional.gaussian_nll_loss`.

    Example:
        >>> nn.GaussianNLLLoss()([0.0], [2.0], [1.0]).item()
        2.0
    """
