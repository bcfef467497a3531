"""Small jobs and data files for tests."""

import io

import numpy as np
from PIL import Image

import fedloom

TINY_JOB = {
    "rounds": 2,
    "device": "cpu",
    "data": {"clients": 3, "samples_per_client": 33, "test_samples": 120},
    "train": {"batch_size": 16},
    "defence": {"name": "none"},
}


def make_tiny_job(**changes):
    """Load `TINY_JOB` with `changes`, in whose keys a double underscore stands for a dot."""
    return fedloom.load_job(TINY_JOB, {key.replace("__", "."): value for key, value in changes.items()})


def simulate_tiny_job(output_directory, **changes):
    """Simulate `make_tiny_job(**changes)` with one worker."""
    return fedloom.simulate(make_tiny_job(**changes), output_directory, workers=1)


def encode_image(shade, size=(8, 8), mode="RGB", image_format="PNG"):
    """Encode a single-colour image whose red channel is `shade`."""
    file = io.BytesIO()
    Image.new("RGB", size, (shade, shade // 2, 255 - shade)).convert(mode).save(file, image_format)
    return file.getvalue()


def write_file(path, content):
    """Write text or bytes to `path`, creating its directory, and return `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def write_price_table(path, row_count=240, seed=0):
    """Write a table whose price is a linear function of area and town, and return its `[data]` settings."""
    rng = np.random.default_rng(seed)
    areas, towns = rng.integers(20, 200, row_count), rng.choice(["north", "south"], row_count)
    lines = [
        f"{area},{town},{2000 * area + 50_000 * (town == 'south')}" for area, town in zip(areas, towns, strict=True)
    ]
    write_file(path, "\n".join(["area,town,price", *lines]))
    features = {"area": {"range": [0, 200]}, "town": {"categories": ["north", "south"]}}
    table = {"label": {"column": "price", "range": [0, 500_000]}, "features": features}
    return {"dataset": "table", "path": str(path), "clients": 3, "table": table}
