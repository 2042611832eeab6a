import colorsys
import json
import pickle

import numpy as np
import pytest
from PIL import Image

import dpt
from dpt.vision import transforms as T
from tests.vision.transform_cases import OF_IMAGES, OF_TENSORS, PIXELS, RECORDED, result

PAIR = ("image", "mask")


def recorded(name):
    dtype, shape, elements = json.loads(RECORDED.read_text())[name]
    return np.frombuffer(bytes.fromhex(elements), dtype).reshape(shape)


@pytest.mark.parametrize("name", OF_IMAGES | OF_TENSORS)
def test_values_are_paddles(name):
    # Paddle's weight for red is 0.2989, and it multiplies by a rounded 1 / 255.
    tolerance = 2e-4 if name in OF_TENSORS else 2**-23
    np.testing.assert_allclose(result(T, name), recorded(name), 0, tolerance, strict=True)


@pytest.mark.parametrize("name", list(OF_IMAGES)[:17])
def test_arrays_and_tensors_come_out_as_images_do(name):
    transform = OF_IMAGES[name](T)
    np.testing.assert_array_equal(transform(PIXELS), recorded(name), strict=True)
    tensor = transform(dpt.to_tensor(PIXELS.transpose(2, 0, 1)))
    np.testing.assert_array_equal(tensor.numpy().transpose(1, 2, 0), recorded(name), strict=True)


@pytest.mark.parametrize("shift", [-0.4, 0.25])
def test_hue_moves_round_the_wheel(shift):
    colours = [colorsys.rgb_to_hsv(*pixel) for pixel in PIXELS.reshape(-1, 3) / 255]
    moved = np.array([colorsys.hsv_to_rgb((h + shift) % 1, s, v) for h, s, v in colours])
    np.testing.assert_allclose(T.adjust_hue(PIXELS / 255, shift).reshape(-1, 3), moved, atol=1e-12)
    # Pillow keeps a hue in 8 bits, and each step of it is up to 6 levels.
    np.testing.assert_allclose(T.adjust_hue(PIXELS, shift).reshape(-1, 3), moved * 255, atol=13)


@pytest.mark.parametrize("mode", ["1", "L", "P", "RGBA", "CMYK", "I", "I;16", "F"])
def test_every_mode_keeps_its_mode_and_values(mode):
    image = Image.fromarray(PIXELS[..., 0] * np.uint16(257)) if mode == "I;16" else None
    image = image or Image.fromarray(PIXELS).convert(mode)
    there_and_back = T.Compose(
        [T.Pad(2), T.RandomRotation((180, 180), "bilinear"), T.hflip, T.vflip]
    )
    back = T.center_crop(there_and_back(image), (5, 7))
    assert back.mode == mode and back.getpalette() == image.getpalette()
    np.testing.assert_array_equal(back, image)
    assert T.resize(image, 10).size == (14, 10) and T.to_tensor(image).shape[1:] == [5, 7]


@pytest.mark.parametrize("kind", [np.asarray, Image.fromarray])
def test_a_mask_moves_with_its_image_and_is_never_blended(kind):
    classes = np.kron([[0, 100], [200, 100]], np.ones((12, 16))).astype("uint8")
    augment = T.Compose(
        [
            T.RandomCrop(22, 2, keys=PAIR),
            T.RandomHorizontalFlip(keys=PAIR),
            T.RandomAffine(40, (0.1, 0.1), (0.8, 1.2), 5, "bilinear", keys=PAIR),
            T.RandomResizedCrop(40, (0.5, 1), keys=PAIR),
            T.BrightnessTransform((0.5, 0.5), keys=PAIR),
            T.ToTensor(keys=PAIR),
        ]
    )
    for _ in range(10):
        image, mask, name = augment((kind(classes), kind(classes), "name"))
        assert name == "name" and mask.dtype == dpt.int64 and set(np.unique(mask)) <= {0, 100, 200}
        assert np.mean(np.abs(image.numpy()[0] * 510 - mask.numpy()) < 40) > 0.9


def test_draws_cover_their_ranges():
    grid = np.arange(12, dtype="uint8").reshape(3, 4)
    assert {T.RandomCrop(2)(grid)[0, 0] for _ in range(80)} == {0, 1, 2, 4, 5, 6}
    assert T.RandomCrop(5, pad_if_needed=True)(grid).sum() == grid.sum()
    assert 25 < sum(T.RandomVerticalFlip(0.2)(grid)[0, 0] == 8 for _ in range(200)) < 55
    for _ in range(20):
        erased = T.RandomErasing(1, (0.1, 0.2), (2, 3))(dpt.ones([3, 40, 40])).numpy() == 0
        height, width = erased.any((0, 2)).sum(), erased.any((0, 1)).sum()
        assert 0.09 < erased.mean() < 0.22 and 1.8 < height / width < 3.3


def test_the_seed_decides_draws_outside_a_loader():
    jitter = pickle.loads(pickle.dumps(T.ColorJitter(0.4, 0.4, 0.4, 0.1)))
    first, second = jitter(PIXELS), jitter(PIXELS)
    dpt.seed(0)
    assert np.array_equal(jitter(PIXELS), first) and not np.array_equal(first, second)


def test_a_static_program_gains_nothing_from_them():
    dpt.enable_static()
    inputs = T.Compose([T.RandomCrop(3), T.ToTensor(), T.Normalize(0.5, 0.5)])(PIXELS)
    assert inputs.numpy().shape == (3, 3, 3)
    assert not dpt.static.default_main_program().global_block().ops


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: T.Resize(0), "positive integer"),
        (lambda: T.Resize(8, "linear"), "interpolation must be one of"),
        (lambda: T.Compose([T.ToTensor]), "such as ToTensor()"),
        (lambda: T.Resize(8, keys=("image", "boxes")), "_apply_KEY"),
        (lambda: T.RandomHorizontalFlip(2), "between 0 and 1"),
        (lambda: T.ColorJitter(hue=0.6), "from 0 to 0.5"),
        (lambda: T.RandomCrop(6)(PIXELS), "6 x 6 pixels from an image of 5 x 7"),
        (lambda: T.RandomCrop(2, keys=PAIR)((PIXELS, PIXELS[:4])), "of one size"),
        (lambda: T.ToTensor(keys=PAIR)((PIXELS, PIXELS)), "one channel of integers"),
        (lambda: T.hflip(np.zeros((1, 28, 28))), "channels last"),
        (lambda: T.hflip("cat.jpg"), "not str"),
        (lambda: T.hflip(dpt.to_tensor(PIXELS / 1, stop_gradient=False)), "no gradient"),
        (lambda: T.Normalize([1, 2, 3])(Image.fromarray(PIXELS)), "Put ToTensor first"),
        (lambda: T.Normalize(0, 0)(PIXELS), "cannot divide"),
        (lambda: T.adjust_brightness(PIXELS / 1, 2), "floats from 0 to 1"),
    ],
)
def test_mistakes(mistake, message):
    with pytest.raises((ValueError, TypeError), match=message):
        mistake()
