// The panel for corrections: its tools, the saved shapes, and undo.

import { recall, remember } from "./address.js";
import { addClasses } from "./classes.js";
import { $, capital, choice, element, notify } from "./dom.js";
import { addDrawing } from "./drawing.js";
import { listKey, onKey } from "./keys.js";
import { addTraining } from "./training.js";

const TOOLS = {
  look: ["Look", "v", "Drag to pan. Click for the row of what is there."],
  stroke: ["Stroke", "s", "Drag a line through pixels of the class. Hold Space to pan."],
  polygon: ["Polygon", "p", "Drag around an area, or click its corners and then the first again."],
  delete: ["Delete", "d", "Click a shape to delete it."],
};

/** A shape on the map. A wide, unseen copy of it takes the clicks. */
function shapeLayer(shape, colour, ondelete) {
  const pointToLayer = (_, place) => L.circleMarker(place, { radius: 3 });
  const seen = L.geoJSON(shape.geometry, { style: { color: colour, weight: 3, fillOpacity: 0.25 }, pointToLayer });
  const style = { className: "target", color: "#fff", weight: 14, opacity: 0, fillOpacity: 0 };
  const target = L.geoJSON(shape.geometry, { style, pointToLayer: (_, place) => L.circleMarker(place, style) });
  return L.layerGroup([seen, target.on("click", ondelete)]);
}

export function addCorrection(view, layers) {
  const { map, api } = view;
  const drawn = L.layerGroup();
  const classes = addClasses(view);
  let file = null; // the server's last description of it
  let changes = Promise.resolve();

  function draw() {
    const here = (file?.shapes ?? []).filter(
      ({ plane }) => plane === null || plane === view.plane || view.about.shape.length < 3,
    );
    drawn.clearLayers();
    for (const shape of here) {
      drawn.addLayer(shapeLayer(shape, classes.colourOf(shape.name), () => change("delete", { id: shape.id })));
    }
  }

  function show(state) {
    file = state;
    classes.update(file.shapes);
    $("#undo").disabled = !file.undo;
    $("#redo").disabled = !file.redo;
    const heading = element("p", {}, file.saved ? "Saved in" : "What you draw is saved in");
    $("#file").replaceChildren(heading, element("code", {}, file.path), element("p", {}, file.note));
    draw();
  }

  /** Send a change once those before it are saved. */
  function change(request, values) {
    changes = changes.then(() => api.post(request, values).then(show, (error) => notify(capital(error.message), 12)));
    return changes;
  }

  function open(isOpen) {
    $("#correct").hidden = !isOpen;
    $("#show-correct").setAttribute("aria-pressed", isOpen);
    remember({ correct: isOpen ? "on" : null });
    map[isOpen ? "addLayer" : "removeLayer"](drawn);
    if (!isOpen) return tools.choose("look");
    const fail = (error) => $("#file").replaceChildren(element("p", { className: "warning" }, capital(error.message)));
    changes = changes.then(() => api.get("annotations").then(show, fail));
  }

  const captions = Object.fromEntries(Object.entries(TOOLS).map(([tool, [caption]]) => [tool, caption]));
  const tools = choice(captions, "look", (tool) => {
    view.tool = $("#map").dataset.tool = tool;
    $("#hint").textContent = TOOLS[tool][2];
    if (tool !== "look") $("#map").classList.remove("bare");
    map.fire("toolchange");
  });
  $("#tools").append(tools);
  $("#show-correct").hidden = false;
  $("#show-correct").onclick = () => open($("#correct").hidden);
  listKey("C", "Open or close Correct", ["c"], $("#show-correct").onclick);
  listKey("V  S  P  D", "Look, stroke, polygon, delete");
  for (const [tool, [caption, key]] of Object.entries(TOOLS)) {
    tools.querySelector(`[value=${tool}]`).title = `${caption} (${key.toUpperCase()})`;
    onKey([key], () => {
      if ($("#correct").hidden && tool !== "look") open(true);
      tools.choose(tool);
    });
  }
  $("#undo").onclick = () => $("#correct").hidden || change("undo", {});
  $("#redo").onclick = () => $("#correct").hidden || change("undo", { again: true });
  listKey("Ctrl+Z", "Undo", ["ctrl+z"], $("#undo").onclick);
  listKey("Ctrl+Shift+Z", "Redo", ["ctrl+shift+z", "ctrl+y"], $("#redo").onclick);

  map.on("planechange", draw);
  map.on("classchosen", () => ["stroke", "polygon"].includes(view.tool) || tools.choose("stroke"));
  addDrawing(view, classes, (shape) => change("add", shape));
  addTraining(view, layers, classes, () => changes);
  tools.choose("look");
  open(recall("correct") !== null);
}
