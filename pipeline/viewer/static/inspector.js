// What a click shows: the rows of the region, object and instance there, with the first of them highlighted.

import { $, capital, element, name, number, row, swatch, text } from "./dom.js";
import { listKey } from "./keys.js";
import { boundsOf } from "./map.js";
import { tileLayer } from "./tiles.js";

function fold(title, pairs, open) {
  const cells = pairs.flatMap(([key, value]) => [element("dt", {}, key), element("dd", {}, number(value))]);
  return element("details", { open }, element("summary", {}, title), element("dl", {}, ...cells));
}

function category(found) {
  const line = row(
    swatch(found.colour),
    name(found.category),
    text("dim", found.name === "trained" ? "new" : found.name),
  );
  line.classList.add("category");
  return line;
}

export function addInspector(view, layers) {
  const [panel, { map }] = [$("#inspector"), view];
  let point, chosen;
  const highlight = tileLayer(view, "overlay", () => chosen, {
    bounds: boundsOf(view.about),
    className: "overlay",
    zIndex: 9,
  });

  function close() {
    point = null;
    panel.hidden = true;
    highlight.remove();
  }

  function choose(found) {
    if (!found) return highlight.remove();
    chosen = { ...layers.get(found.name).settings(), only: found.label };
    highlight.repaint();
    highlight.addTo(map);
  }

  async function show(place) {
    const asked = (point = { ...place, plane: view.plane, scale: view.scale, channels: view.channels });
    const answer = await view.api.get("point", asked);
    if (asked !== point) return;
    const rank = (found) => Number(layers.get(found.name).shown);
    const rows = answer.layers
      .filter((found) => found.row)
      .reverse()
      .sort((a, b) => rank(b) - rank(a));
    const folds = rows.map((found, at) => {
      const scale = found.name === "objects" ? ` at scale ${number(asked.scale)}` : "";
      const made = fold(`${capital(found.noun)} ${number(found.label)}${scale}`, found.row, at === 0);
      made.firstChild.onclick = () => made.open || choose(found);
      return made;
    });
    const parts = [
      row(
        text("grow dim", `x ${number(Math.floor(place.x))}, y ${number(Math.floor(place.y))}`),
        element("button", { className: "quiet", "aria-label": "Close", onclick: close }, "×"),
      ),
      ...answer.layers.filter((found) => !found.row).map(category),
      ...folds,
      !answer.layers.length && element("p", { className: "dim" }, "No label here: it is masked, or outside them all."),
      answer.values.length > 0 && fold("Pixel", answer.values, !rows.length),
    ];
    panel.replaceChildren(...parts.filter(Boolean));
    panel.hidden = false;
    choose(rows[0]);
  }

  map.on("click", ({ latlng }) => view.tool === "look" && show({ y: latlng.lat, x: latlng.lng }));
  map.on("scalechange", () => point && show(point));
  map.on("cancel", close);
  listKey("Esc", "Close, or cancel a polygon", ["escape"], () => map.fire("cancel"));
}
