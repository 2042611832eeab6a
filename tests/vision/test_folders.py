import json
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import dpt
from dpt.vision.datasets import DatasetFolder, ImageFolder
from dpt.vision.pillow import pillow
from tests import jobs
from tests.vision.transform_cases import PIXELS

ORANGE = Image.new("RGB", (4, 2), (255, 102, 0))


def put(root, *names, image=ORANGE, **options):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        if image is None:
            (root / name).write_bytes(b"\0\5\x16\7 not an image")
        else:
            image.save(root / name, **options)


def test_a_folder_is_read_as_people_keep_it(tmp_path):
    root = tmp_path / ".cache" / "my pets"
    put(root, "dog/b.PNG", "dog/a.JPEG", "dog/old/a.png", "chât/1.Bmp", "cover.png")
    put(root, ".ipynb_checkpoints/a.png", "dog/.ipynb_checkpoints/a.png", "dog/@eaDir/a.png")
    strays = ".DS_Store", "dog/._a.JPEG", "dog/Thumbs.db", "__MACOSX/dog/a.png", "dog/notes.txt"
    put(root, *strays, image=None)
    (root / "emu").mkdir()
    (root / "dog/old/back").symlink_to(root)
    (root / "fox").symlink_to(root / "chât")
    pets = DatasetFolder(root)
    assert pets.class_to_idx == {"chât": 0, "dog": 1, "emu": 2, "fox": 3}
    names = ["chât/1.Bmp", "dog/a.JPEG", "dog/b.PNG", "dog/old/a.png", "fox/1.Bmp"]
    assert [path for path, _ in pets.samples] == [str(root / name) for name in names]
    ((images, labels),) = dpt.io.DataLoader(pets, batch_size=8)
    assert images.shape == [5, 2, 4, 3] and labels.tolist() == pets.targets == [0, 1, 1, 1, 3]
    assert ImageFolder(root).samples == [str(root / name) for name in ["cover.png", *names]]
    assert ImageFolder(root, transform=lambda image: image.size)[0] == [(4, 2)]
    texts = DatasetFolder(root, lambda path: Path(path).name, is_valid_file=lambda x: "dog/" in x)
    assert [name for name, _ in texts] == ["a.JPEG", "b.PNG", "notes.txt", "a.png"]
    assert len(DatasetFolder(root, extensions=[".bmp", ".TXT"])) == 3


@pytest.mark.parametrize(
    ("name", "image", "options", "colour"),
    [
        ("grey.png", Image.new("L", (4, 2), 77), {}, [77] * 3),
        ("bits.png", Image.new("1", (4, 2), 1), {}, [255] * 3),
        ("deep.png", Image.new("I;16", (4, 2), 77 * 257), {}, [77] * 3),
        ("deep.pgm", Image.new("I;16", (4, 2), 77 * 257), {}, [77] * 3),
        ("deep.tif", Image.new("I;16B", (4, 2), 20000), {}, [78] * 3),
        ("floats.tif", Image.new("F", (4, 2), 0.2), {}, [51] * 3),
        ("palette.gif", ORANGE.quantize(), {}, [255, 102, 0]),
        ("clear.png", ORANGE.quantize(), {"transparency": 0}, [255] * 3),
        ("half.png", Image.new("RGBA", (4, 2), (255, 0, 0, 51)), {}, [255, 204, 204]),
        ("solid.png", Image.new("LA", (4, 2), (77, 255)), {}, [77] * 3),
        ("print.jpg", ORANGE.convert("CMYK"), {"quality": 100}, [255, 102, 0]),
        ("named wrongly.jpg", ORANGE, {"format": "PNG"}, [255, 102, 0]),
        ("bad tags.png", ORANGE, {"exif": b"Exif\0\0nonsense"}, [255, 102, 0]),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
@pytest.mark.filterwarnings("error")
def test_every_kind_of_image_becomes_rgb(tmp_path, name, image, options, colour):
    put(tmp_path, name, image=image, **options)
    assert np.asarray(ImageFolder(tmp_path)[0][0]).tolist() == [[colour] * 4] * 2


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.jpg"])
def test_a_photo_is_turned_upright(tmp_path, name):
    (exif := Image.Exif())[0x0112] = 6  # its top is on its left
    photo = np.kron([[0, 255, 0], [0, 0, 90]], np.ones((8, 8))).astype("uint8")
    put(
        tmp_path,
        name,
        image=Image.fromarray(photo),
        exif=exif,
        quality=100 if "j" in name else None,
    )
    np.testing.assert_array_equal(dpt.vision.image_load(tmp_path / name), np.rot90(photo, -1))
    assert ImageFolder(tmp_path)[0][0].size == (16, 24)


@pytest.mark.parametrize("kept", [0, 10, 100])
def test_a_broken_image_is_named(tmp_path, kept):
    put(tmp_path, "cat/good.png", "cat/bad.png", image=Image.fromarray(PIXELS))
    (path := tmp_path / "cat/bad.png").write_bytes(path.read_bytes()[:kept])
    with pytest.raises(OSError, match=f"Cannot read the image {path}"):
        list(dpt.io.DataLoader(DatasetFolder(tmp_path), batch_size=2, num_workers=1))


def test_mistakes(tmp_path, monkeypatch):
    put(tmp_path, "a.tif", image=Image.new("F", (2, 2), 300))
    with pytest.raises(RuntimeError, match="use ImageFolder"):
        DatasetFolder(tmp_path)
    with pytest.raises(FileNotFoundError, match="missing"):
        DatasetFolder(tmp_path / "missing")
    with pytest.raises(ValueError, match=r"a\.tif has values from 300"):
        ImageFolder(tmp_path)[0]
    with pytest.raises(ZeroDivisionError, match=r"Raised for the file .*a\.tif"):
        ImageFolder(tmp_path, dpt.vision.image_load, transform=lambda image: 1 / 0)[0]
    put(tmp_path, "phone.HEIC", image=None)
    with pytest.warns(RuntimeWarning, match=r"phone\.HEIC") as caught:
        images = ImageFolder(tmp_path)
    assert caught[0].filename == __file__
    pillow.cache_clear()
    monkeypatch.setitem(sys.modules, "PIL.Image", None)
    with pytest.raises(ModuleNotFoundError, match="pip install pillow"):
        images[0]


@pytest.mark.slow
def test_workers_and_threads_change_neither_draws_nor_samplers(tmp_path):
    for number in range(7):
        put(tmp_path, f"{number % 2}/{number}.png", image=Image.fromarray(PIXELS + number))
    script = Path(__file__).with_name("folder_job.py")
    alone, together = (jobs.run([script, tmp_path], workers) for workers in (1, 3))
    assert alone.stdout == together.stdout and not together.stderr
    without_threads, with_threads = json.loads(alone.stdout)
    assert without_threads == with_threads and len(set(with_threads)) > 0.7 * len(with_threads)
