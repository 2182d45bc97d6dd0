// The start of the page: the list of a batch, or one result.

import { recall } from "./address.js";
import { catalog, resultApi } from "./api.js";
import { showBatch } from "./batch.js";
import { addCorrection } from "./correct.js";
import { $, capital, notify, number } from "./dom.js";
import { addInspector } from "./inspector.js";
import { addLayers } from "./layers.js";
import { createView } from "./map.js";
import { addPicture } from "./picture.js";
import { addLocator, addPlanes, addReadouts } from "./readouts.js";

function setTitle(title, facts) {
  document.title = `${title} · seamfree`;
  $("#title").textContent = title;
  $("#facts").textContent = facts.filter(Boolean).join("  ·  ");
}

async function showResult(title, api) {
  const about = await api.get("description");
  setTitle(title, [about.input.split(/[/\\]/).pop(), `${about.shape.map(number).reverse().join(" × ")} pixels`]);
  $("#waiting").hidden = true;
  $("#result").hidden = false;
  $("#correct").hidden = recall("correct") === null;

  const view = createView(about, api);
  addPlanes(view);
  addReadouts(view);
  const layers = addLayers(view);
  addInspector(view, layers);
  addCorrection(view, layers);
  await addPicture(view);
  addLocator(view);
}

async function start() {
  const results = await catalog();
  if (!results.batch) return showResult(results.name, resultApi(0));
  const chosen = results.rows.find((row) => row.name === recall("input") && row.number !== null);
  if (chosen) {
    Object.assign($("#back"), { hidden: false, textContent: results.name });
    return showResult(chosen.name, resultApi(chosen.number));
  }
  const failed = results.rows.filter((row) => row.status === "failed").length;
  setTitle(results.name, [`${results.rows.length} inputs`, failed && `${failed} failed`]);
  $("#waiting").hidden = $("#show-keys").hidden = true;
  showBatch(results.rows);
}

addEventListener("unhandledrejection", ({ reason }) => notify(capital(reason.message)));
start().catch((error) => {
  if ($("#waiting").hidden) throw error;
  Object.assign($("#waiting"), { className: "empty warning", textContent: `This cannot be shown: ${error.message}` });
});
