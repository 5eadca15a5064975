"""Composes pictures with faces from scikit-image's photographs, for want of a camera's own.

Usage: python examples/make_photos.py FOLDER COUNT [SEED]

One more is written to FOLDER.nv12, as a camera would give it.
"""

import sys
from pathlib import Path

import numpy as np
from PIL import Image, ImageEnhance, ImageFilter, ImageOps
from skimage import data

from deploykit.data.frames import packed

WIDTH, HEIGHT = 640, 480
PLACES = [data.coffee, data.rocket, data.brick, data.grass, data.gravel, data.hubble_deep_field]


def portraits():
    """An astronaut in colour, and the small grey faces of Labeled Faces in the Wild."""
    astronaut = Image.fromarray(data.astronaut()).crop((125, 15, 325, 215))
    faces = [Image.fromarray(np.uint8(255 * face)) for face in data.lfw_subset()[:100]]
    tinted = [ImageOps.colorize(face, "#140a05", "#ffe6d2", "#be8c6e") for face in faces]
    return [astronaut] * len(tinted) + tinted


def scene(places, faces, random):
    place = places[random.integers(len(places))]
    picture = ImageOps.fit(place, (WIDTH, HEIGHT), bleed=random.uniform(0, 0.3))
    count = random.integers(1, 4)
    for column in range(count):
        room = WIDTH // count
        size = int(random.uniform(0.6, 1) * min(room, 320))
        face = faces[random.integers(len(faces))].resize((size, size), Image.Resampling.BICUBIC)
        face = ImageOps.mirror(face) if random.integers(2) else face
        face = ImageEnhance.Brightness(face).enhance(random.uniform(0.6, 1.2))
        edge = ImageOps.expand(Image.new("L", (size - 12, size - 12), 255), 6)
        left = column * room + random.integers(room - size + 1)
        corner = int(left), int(random.integers(HEIGHT - size))
        picture.paste(face, corner, edge.filter(ImageFilter.BoxBlur(5)))
    return picture


def main(folder, count, seed="0"):
    Path(folder).mkdir(exist_ok=True)
    places = [Image.fromarray(load()).convert("RGB") for load in PLACES]
    faces, random = portraits(), np.random.default_rng(int(seed))
    for number in range(int(count)):
        scene(places, faces, random).save(Path(folder, f"{number}.jpg"), quality=90)
    frame = packed(np.asarray(scene(places, faces, random)), "nv12")
    Path(f"{Path(folder)}.nv12").write_bytes(frame.tobytes())


if __name__ == "__main__":
    main(*sys.argv[1:])
