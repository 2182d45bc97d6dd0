"""Drawing and training, in a browser."""

import json
import shlex
import subprocess
import sys

import numpy as np
import pytest

import pipeline
from pipeline.base.geometry import Box
from pipeline.cli import main
from pipeline.sources.shapes import read_shapes
from tests.support.runs import environment
from tests.viewer.test_looking import ORANGE, PART, VIEW, in_part

pytestmark = pytest.mark.xdist_group("viewer")

DARK, BRIGHT = "<b>dark</b> & 'µ'", "bright; $(rm x)"


def add_class(page, name):
    page.get_by_label("New class").fill(name)
    page.keyboard.press("Enter")


def counts_are(page, *counts):
    script = "(wanted) => [...document.querySelectorAll('#classes .dim')].slice(-2).map((n) => n.innerText) == wanted"
    page.wait_for_function(script, arg=",".join(map(str, counts)))


@pytest.mark.parametrize(
    ("kind", "over"), [("slide", "pixels"), ("scene", "regions"), ("stack", "pixels"), ("format 1", "regions")]
)
def test_draw_train_and_run_the_command(page, copy_of, on_threads, kind, over):
    folder, image = copy_of(kind)
    before = {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    info, plane = pipeline.Result(folder).record.image, (5,) if kind == "stack" else ()
    page.open(folder, image, **VIEW, z=5, correct="on", instances="off")
    page.until("#train-state", "Draw in two classes")
    add_class(page, DARK)
    page.drag((14.5, 15.5), (21.5, 15.5))
    page.drag((26.5, 27.5), (26.5, 33.5), (32.5, 33.5))
    add_class(page, BRIGHT)
    page.keyboard.press("p")
    page.drag((26, 14), (34, 14), (34, 22), (26, 22))
    for corner in [(14, 26), (22, 26), (22, 34), (14, 34), (14, 26)]:
        page.click_at(*corner)
    page.drag((38, 26), (42, 26), (42, 30))
    counts_are(page, 2, 3)
    page.keyboard.press("Control+z")
    counts_are(page, 2, 2)
    page.keyboard.press("d")
    page.click_at(18, 15.5)
    counts_are(page, 1, 2)
    page.reload()
    counts_are(page, 1, 2)
    page.click("#undo")
    counts_are(page, 2, 2)
    assert page.locator("#classes .name").all_inner_texts()[-2:] == [DARK, BRIGHT]

    shapes = read_shapes(page.inner_text("#file code"), info)
    marks = np.array([None, *shapes.classes])[shapes.rasterize(Box.of(info.shape))]
    wanted = np.full((24, 96, 144), None)
    z = plane[0] if plane else 0
    wanted[z, 15, 14:22] = wanted[z, 27:34, 26] = wanted[z, 33, 26:33] = DARK
    wanted[z, 14:22, 26:34] = wanted[z, 26:34, 14:22] = BRIGHT
    assert np.array_equal(marks, wanted[Box.of(info.shape).shift(info.origin).slices])

    if over == "regions":
        page.get_by_role("button", name="Over regions").click()
    page.keyboard.press("t")
    page.locator("#outcome, #train-state.warning").locator("visible=true").wait_for(timeout=300_000)
    assert page.inner_text("#train-state") == ""
    program, *arguments = shlex.split(page.inner_text("#command"))
    assert (program, main(arguments)) == ("seamfree", 0)
    complete = pipeline.Result(f"{folder}-retrained")
    assert (complete.record.svm.over, complete.record.svm.classes) == (over, [DARK, BRIGHT])
    assert page.inner_text("#score strong") == f"{complete.record.svm.accuracy:.1%}"

    page.get_by_label("Opacity of trained").fill("1")
    page.evaluate("document.querySelector('#map svg').style.display = 'none'")
    colour = page.locator("#classes .swatch").nth(-2).evaluate("(swatch) => swatch.style.background.match(/\\d+/g)")
    is_dark = (page.shown(*PART) == np.array(colour, int)).all(axis=-1)
    assert np.array_equal(is_dark, in_part(complete.classes[plane or ...], info.origin[1:]) == 1)
    assert 0 < is_dark.mean() < 1
    assert {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()} == before


def test_shapes_survive_a_killed_server(page, copy_of):
    folder, _ = copy_of("slide")
    line = [sys.executable, "-m", "pipeline", "view", str(folder), "--no-browser", "--port", "0"]
    with subprocess.Popen(line, env=environment(), stdout=subprocess.PIPE, text=True) as server:
        try:
            page.visit(server.stdout.readline().strip(), **VIEW, correct="on")
            page.settle()
            add_class(page, "A")
            page.drag((14, 14), (20, 20))
            counts_are(page, 1)
        finally:
            server.kill()
        assert server.stdout.read() == ""
    page.drag((30, 14), (36, 20))
    page.until("#notices", "server does not answer")
    (feature,) = json.loads(folder.with_name(f"{folder.name}.annotations.geojson").read_bytes())["features"]
    assert feature["geometry"] == {"type": "LineString", "coordinates": [[14, 14], [20, 20]]}
    assert feature["properties"] == {"objectType": "annotation", "classification": {"name": "A", "color": [*ORANGE]}}
    page.open(folder, correct="on")
    counts_are(page, 1)
