"""Annotated images of stripes, and the configs that classify them."""

import json

import numpy as np

import pipeline
from tests.support.learning_runs import learning_config
from tests.support.runs import save

COLOURS = {"tumour": (150, 60, 140), "stroma": (230, 150, 180), "fat": (240, 240, 235)}
NUMBERS = {"fat": 1, "stroma": 2, "tumour": 3}
STRIPE = 24
SEGMENT = {"meanshift": {"min_size": 10}}


def stripes(names, seed=0):
    """An image of upright stripes of those classes, and the class numbers of its pixels."""
    across = np.repeat(names, STRIPE)
    image = np.array([COLOURS[name] for name in across]) + np.random.default_rng(seed).normal(
        0, 3, (48, len(across), 3)
    )
    return image.clip(1, 255).astype(np.uint8), np.tile([NUMBERS[name] for name in across], (48, 1))


def shape(name, left, top, width=STRIPE, height=12):
    ring = [[left, top], [left + width, top], [left + width, top + height], [left, top + height], [left, top]]
    properties = {"objectType": "annotation"} | ({"classification": {"name": name}} if name else {})
    return {"type": "Feature", "geometry": {"type": "Polygon", "coordinates": [ring]}, "properties": properties}


def write_shapes(path, shapes):
    path.write_text(json.dumps({"type": "FeatureCollection", "features": shapes}))
    return str(path)


def annotated(folder, stem="a", names=("tumour", "stroma", "fat", "tumour"), seed=0):
    """Saves stripes, and two shapes on each. Returns the class numbers."""
    image, truth = stripes(names, seed)
    save(folder / f"{stem}.tif", image)
    write_shapes(
        folder / f"{stem}.geojson", [shape(n, i * STRIPE, top) for i, n in enumerate(names) for top in (0, 30)]
    )
    return truth


def config(folder, out="out", stem="a", svm=(), **sections):
    svm = dict(svm) if "model" in svm else {"annotations": str(folder / "{stem}.geojson"), "samples": 300, **dict(svm)}
    return learning_config(folder / f"{stem}.tif", folder / out, svm=svm, **sections)


def classify(*arguments, **sections):
    return pipeline.run(config(*arguments, **sections))
