// The pointer as a pen: it extends a Leaflet line, which is saved when it is finished.

import { $, notify } from "./dom.js";
import { isTyping, listKey } from "./keys.js";

const NEAR = 8; // screen pixels within which a press is a click, and a click closes a polygon

/** `save` takes a finished shape, and resolves when the server has answered. */
export function addDrawing(view, classes, save) {
  const { map } = view;
  const guide = L.polyline([], { weight: 2, dashArray: "4 6" }); // from a polygon's last corner to the pointer
  let line = null;
  let press = null; // while the button is down: whether it began the line, and whether the pointer has moved
  let isPanning = false;

  const isPen = () => ["stroke", "polygon"].includes(view.tool) && !isPanning;
  const apart = (a, b) => map.project(a).distanceTo(map.project(b));
  const allowPanning = () => map.dragging[isPen() ? "disable" : "enable"]();

  function cancel() {
    line?.remove();
    guide.remove();
    [line, press] = [null, null];
  }

  function finish() {
    if (!line) return;
    const [finished, name] = [line, classes.current()];
    const corners = L.LineUtil.simplify(
      line.getLatLngs().map((place) => map.project(place)),
      0.5,
    );
    const points = corners
      .map((corner) => map.unproject(corner))
      .map(({ lat, lng }) => [+lng.toFixed(2), +lat.toFixed(2)]);
    line = null;
    cancel();
    save({ kind: view.tool, points, plane: view.plane, name, colour: classes.colourOf(name) }).then(() =>
      finished.remove(),
    );
  }

  $("#map").addEventListener("pointerdown", (event) => {
    if (!isPen() || event.button !== 0 || !event.isPrimary) return;
    if (classes.current() === null) return notify("Add a class to draw in.", 4);
    document.activeElement.blur();
    const [place, corners] = [map.mouseEventToLatLng(event), line?.getLatLngs() ?? []];
    if (corners.length > 2 && [corners[0], corners.at(-1)].some((end) => apart(end, place) < NEAR)) return finish();
    const color = classes.colourOf(classes.current());
    line ??= L.polyline([], { color, weight: 3 }).addTo(map);
    line.addLatLng(place);
    guide.setStyle({ color }).setLatLngs([]).addTo(map);
    press = { first: line.getLatLngs().length === 1, dragged: false };
    $("#map").setPointerCapture(event.pointerId);
  });
  $("#map").addEventListener("pointermove", (event) => {
    if (!line || !event.isPrimary) return;
    const [place, last] = [map.mouseEventToLatLng(event), line.getLatLngs().at(-1)];
    if (!press) return guide.setLatLngs([last, place]);
    press.dragged ||= view.tool === "stroke" || apart(last, place) >= NEAR;
    if (press.dragged) line.addLatLng(place);
  });
  $("#map").addEventListener("pointerup", () => {
    if (press && (view.tool === "stroke" || (press.first && press.dragged))) finish();
    press = null;
  });
  $("#map").addEventListener("pointercancel", cancel);

  for (const type of ["keydown", "keyup"]) {
    addEventListener(type, (event) => {
      if (event.key !== " " || isTyping(event) || view.tool === "look") return;
      event.preventDefault();
      isPanning = type === "keydown";
      allowPanning();
    });
  }
  map.on("cancel planechange toolchange", cancel);
  map.on("toolchange", allowPanning);
  listKey("Space", "Hold to pan while drawing");
  listKey("Enter", "Finish a polygon", ["enter"], finish);
}
