"""What the classifier benchmarks train and test on: outlines of tissue, simulated strokes, and flat patches."""

from pathlib import Path

import numpy as np
import tifffile
from scipy import ndimage
from skimage.draw.draw import line, polygon

TISSUES = ("glass", "dermis", "epidermis")
_CROP = (700, 900)
# Crops of CMU-1-Small-Region.svs by their top and left, and outlines in them as x, y, x, y, ... The outlines are
# model-labelled: a language model drew them from pictures of the crops. They leave out borders, keratin and vessels.
_OUTLINES: dict[str, tuple[tuple[int, int], dict[str, list[str]]]] = {
    "middle": (
        (1500, 600),
        {
            "glass": ["0 0 160 0 160 40 240 45 235 180 195 290 185 370 115 405 145 450 145 550 110 620 115 700 0 700"],
            "dermis": [
                "262 10 420 10 410 110 375 215 325 310 280 420 250 510 200 610 185 690 145 690 175 540 185 430 "
                "230 290 258 190",
                "465 160 470 290 455 440 490 520 490 690 325 690 325 520 350 400 400 290",
                "895 320 895 690 785 690 800 560 835 430",
            ],
            "epidermis": [
                "455 5 590 5 555 110 555 200 590 290 650 380 720 410 790 370 890 190 890 270 815 390 780 520 755 690 "
                "700 690 745 530 735 460 690 460 590 560 585 690 515 690 510 500 480 430 490 270 500 140 440 130",
                "290 440 318 440 300 560 303 690 205 690 225 610 265 530",
            ],
        },
    ),
    "lower": (
        (2260, 450),
        {
            "glass": ["0 0 255 0 240 110 200 195 150 195 115 290 105 345 55 395 45 560 75 690 0 690"],
            "dermis": [
                "450 10 635 10 660 65 720 95 680 250 700 285 740 255 820 130 890 50 890 500 800 520 750 580 600 460 "
                "585 560 660 650 690 690 280 690 285 540 370 515 405 450 360 320 360 200 400 100",
                "280 10 322 10 312 170 270 260 215 360 160 440 110 510 105 690 90 690 80 560 75 430 130 370 "
                "165 280 230 200 275 110",
            ],
            "epidermis": [
                "345 5 430 5 375 100 350 190 338 290 355 390 378 460 340 490 270 510 255 580 252 690 140 690 125 570 "
                "135 500 200 410 250 320 310 230 335 130",
                "655 5 875 5 810 95 745 190 712 255 700 245 745 130 740 75 680 45",
            ],
        },
    ),
    "upper": (
        (560, 700),
        {
            "glass": [
                "0 0 255 0 255 160 215 195 205 345 165 380 125 480 0 470",
                "0 550 135 555 165 610 170 690 0 690",
                "570 0 690 0 700 150 665 225 640 200 665 100 630 45 570 45",
            ],
            "dermis": [
                "370 175 425 175 435 245 400 320 375 420 380 500 425 600 425 690 200 690 245 560 255 400 300 310"
            ],
            "epidermis": [
                "410 120 480 110 510 200 560 270 550 380 570 440 680 400 790 330 800 345 715 415 690 480 610 570 "
                "555 690 480 690 470 570 405 480 405 380 450 280 450 170"
            ],
        },
    ),
}


def tissue_crops(slide: Path) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """By name, each crop's pixels and classes. A class is its place in `TISSUES`, from 1, and 0 is unlabelled."""
    pixels, crops = tifffile.imread(slide), {}
    for name, ((top, left), outlines) in _OUTLINES.items():
        classes = np.zeros(_CROP, np.uint8)
        for number, tissue in enumerate(TISSUES, 1):
            for outline in outlines[tissue]:
                x, y = np.array(outline.split(), int).reshape(-1, 2).T
                classes[polygon(y, x, _CROP)] = number
        crops[name] = pixels[top : top + _CROP[0], left : left + _CROP[1]].copy(), classes
    return crops


def strokes(classes: np.ndarray, length: int, seed: int, count: int = 12) -> np.ndarray:
    """A label image with `count` straight strokes in each class, 3 pixels wide, that stop short of its border."""
    rng, marks = np.random.default_rng(seed), np.zeros(classes.shape, np.uint8)
    for number in np.unique(classes[classes > 0]):
        inside = ndimage.binary_erosion(classes == number)
        for y, x in rng.choice(np.argwhere(ndimage.binary_erosion(inside)), count, replace=False):
            angle, stroke = rng.uniform(0, np.pi), np.zeros(classes.shape, bool)
            step = length / 2 * np.array([np.sin(angle), np.cos(angle)])
            ends = np.rint(np.add([-step, step], (y, x))).astype(int).clip(0, np.subtract(classes.shape, 1))
            stroke[line(*ends.ravel())] = True
            pieces = ndimage.label(ndimage.binary_dilation(stroke, np.ones((3, 3))) & inside)[0]
            marks[pieces == pieces[y, x] if pieces[y, x] else False] = number
    return marks


def flat_patches(seed: int, side: int = 48, count: int = 6) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Squares of three colours under noise: the pixels, their classes, and marks in the middle of some squares."""
    rng = np.random.default_rng(seed)
    squares = rng.permutation(np.arange(count**2) % 3).reshape(count, count)
    classes = np.kron(squares, np.ones((side, side), int))
    colours = np.array([(150, 60, 140), (230, 150, 180), (240, 240, 235)])
    pixels = (colours[classes] + rng.normal(0, 4, (*classes.shape, 3))).clip(0, 255).astype(np.uint8)
    marked = np.kron(np.indices(squares.shape).sum(axis=0) % 2, np.pad(np.ones((side // 3,) * 2, int), side // 3))
    return pixels, (classes + 1).astype(np.uint8), ((classes + 1) * marked).astype(np.uint8)
