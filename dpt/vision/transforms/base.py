"""What all transforms share, and their composition."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

from dpt.vision.transforms.images import Image, size_of


class BaseTransform:
    """The base class of transforms, which are called with an image or with a tuple.

    A subclass defines `_apply_image(image)`, and `_apply_KEY` for any other key. What
    `_get_params(inputs)` returns, such as a draw from `dpt.io.get_rng()`, is `self.params` in each.

    Args:
        keys: What each item of a tuple is: `"image"`, or `"mask"` for an image of class numbers,
            which is moved with the image and never blended. Further items pass through.

    Example:
        >>> flip = dpt.vision.transforms.RandomHorizontalFlip(1, keys=("image", "mask"))
        >>> flip((np.array([[0.5, 0.9]]), np.array([[0, 1]]), "name"))
        (array([[0.9, 0.5]]), array([[1, 0]]), 'name')
    """

    def __init__(self, keys: Sequence[str] | None = None) -> None:
        self.keys = ("image",) if keys is None else tuple(keys)
        if isinstance(keys, str) or not all(hasattr(self, f"_apply_{key}") for key in self.keys):
            raise ValueError(
                f"{type(self).__name__} cannot take keys={keys!r}. They are a tuple, such as "
                "('image', 'mask'), and each needs a method _apply_KEY."
            )
        self._params_by_thread: dict[int, Any] = {}  # a loader's threads share the transform

    @property
    def params(self) -> Any:
        """What `_get_params` returned for the call that this thread is making."""
        return self._params_by_thread.get(threading.get_ident())

    @params.setter
    def params(self, params: Any) -> None:
        self._params_by_thread[threading.get_ident()] = params

    def __call__(self, inputs: Any) -> Any:
        items = inputs if isinstance(inputs, tuple) else (inputs,)
        self.params = self._get_params(items)
        pairs = zip(self.keys, items, strict=False)
        outputs = *(getattr(self, f"_apply_{key}")(x) for key, x in pairs), *items[len(self.keys) :]
        return outputs if len(outputs) > 1 else outputs[0]

    def __repr__(self) -> str:
        shown = (f"{name}={x!r}" for name, x in vars(self).items() if not name.startswith("_"))
        return f"{type(self).__name__}({', '.join(shown)})"

    def _get_params(self, inputs: tuple[Any, ...]) -> Any:
        return None

    def _apply_image(self, img: Image) -> Image:
        raise NotImplementedError(f"{type(self).__name__} needs an _apply_image method.")

    def _shared_size(self, inputs: tuple[Any, ...]) -> tuple[int, int]:
        pairs = zip(self.keys, inputs, strict=False)
        sizes = [size_of(item) for key, item in pairs if key in ("image", "mask")]
        if len(set(sizes)) > 1:
            raise ValueError(f"An image and its mask must be of one size, but they are {sizes}.")
        return sizes[0]


class SparesMasks(BaseTransform):
    """Changes an image's values, and so leaves its mask alone."""

    def _apply_mask(self, mask: Image) -> Image:
        return mask


class Compose:
    """Applies transforms one after another.

    Args:
        transforms: Functions of one argument.

    Example:
        >>> T = dpt.vision.transforms
        >>> prepare = T.Compose([T.RandomCrop(24), T.ToTensor(), T.Normalize(0.5, 0.5)])
        >>> prepare(np.zeros((32, 32, 3), "uint8")).shape
        [3, 24, 24]
    """

    def __init__(self, transforms: Sequence[Callable[[Any], Any]]) -> None:
        self.transforms = list(transforms)
        for transform in self.transforms:
            if not callable(transform) or isinstance(transform, type):
                raise TypeError(f"Compose takes transforms such as ToTensor(), not {transform!r}.")

    def __call__(self, data: Any) -> Any:
        for transform in self.transforms:
            data = transform(data)
        return data

    def __repr__(self) -> str:
        return f"Compose({self.transforms})"
