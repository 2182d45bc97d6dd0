// The classes to draw in: those of the result, those of the shapes, and those that the user adds.

import { recall, remember } from "./address.js";
import { $, element, name, notify, swatch, text } from "./dom.js";
import { listKey } from "./keys.js";

const COLOURS = [
  "#e69f00",
  "#56b4e9",
  "#009e73",
  "#f0e442",
  "#0072b2",
  "#d55e00",
  "#cc79a7",
  "#9b6bff",
  "#8bd346",
  "#ff5c8a",
];
const MOST_CLASSES = 32;

export function addClasses({ map, about }) {
  const colours = new Map(); // by name
  let counts = new Map();
  let current = recall("class");

  function add(label, colour) {
    const unused = COLOURS.find((each) => ![...colours.values()].includes(each));
    if (!colours.has(label)) colours.set(label, colour ?? unused ?? COLOURS[colours.size % COLOURS.length]);
  }

  function choose(label) {
    current = label;
    remember({ class: label });
    draw();
    map.fire("classchosen");
  }

  function draw() {
    const buttons = [...colours].map(([label, colour]) => {
      const properties = { className: "quiet row", role: "radio", "aria-checked": label === current };
      const parts = [swatch(colour), name(label), text("dim", String(counts.get(label) ?? 0))];
      return element("button", { ...properties, onclick: () => choose(label) }, ...parts);
    });
    const advice = element("p", { className: "dim" }, "Name two or more, such as Tumour and Stroma.");
    $("#classes").replaceChildren(...(buttons.length ? buttons : [advice]));
  }

  $("#new-class").onsubmit = (event) => {
    event.preventDefault();
    const [input, label] = [event.target[0], event.target[0].value.trim()];
    if (!label || label.endsWith("*")) return notify("A class needs a name that does not end in *.", 6);
    if (!colours.has(label) && colours.size >= MOST_CLASSES) return notify(`The limit is ${MOST_CLASSES} classes.`, 6);
    add(label);
    choose(label);
    input.value = "";
    document.activeElement.blur();
  };
  listKey("1 to 9", "Choose a class", [..."123456789"], (key) => {
    if (!$("#correct").hidden && key <= colours.size) choose([...colours.keys()][key - 1]);
  });
  for (const each of about.layers.find((layer) => layer.name === "classes")?.legend ?? []) add(each.name, each.colour);

  return {
    colours,
    colourOf: (label) => colours.get(label) ?? "#999999",
    drawn: () => [...counts.keys()],
    current: () => (colours.has(current) ? current : null),

    /** Take the classes of the saved shapes, and count those. */
    update(shapes) {
      counts = new Map();
      for (const shape of shapes.filter((each) => each.name !== null)) {
        add(shape.name, shape.colour);
        counts.set(shape.name, (counts.get(shape.name) ?? 0) + 1);
      }
      current ||= [...colours.keys()][0];
      if (current) add(current);
      draw();
      map.fire("shapeschange");
    },
  };
}
