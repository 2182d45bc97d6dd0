// What says where the view is: the plane, the scale bar, the position and the locator.

import { remember } from "./address.js";
import { $, number } from "./dom.js";
import { listKey } from "./keys.js";
import { boundsOf } from "./map.js";

// Each unit, with its size in that of the result
const UNITS = {
  um: [
    ["nm", 1e-3],
    ["µm", 1],
    ["mm", 1e3],
    ["m", 1e6],
  ],
  m: [
    ["cm", 0.01],
    ["m", 1],
    ["km", 1e3],
  ],
};
const LONGEST_BAR = 140; // screen pixels

function withUnit(length, unit) {
  const units = UNITS[unit?.name] ?? [["px", 1]];
  const [symbol, size] = units.findLast(([, each]) => each <= length * 1.001) ?? units[0];
  return `${number(length / size)} ${symbol}`;
}

export function addReadouts({ map, about: { unit } }) {
  function update() {
    const magnification = 2 ** map.getZoom();
    const perPixel = (unit?.pixel ?? 1) / magnification;
    const power = 10 ** Math.floor(Math.log10(LONGEST_BAR * perPixel));
    const length = power * [5, 2, 1].find((digit) => digit * power <= 1.001 * LONGEST_BAR * perPixel);
    $("#scale-bar span").textContent = withUnit(length, unit);
    $("#scale-bar div").style.width = `${length / perPixel}px`;
    $("#magnification").textContent =
      `${number(magnification < 0.1 ? +(100 * magnification).toPrecision(2) : Math.round(100 * magnification))}%`;
  }
  map.on("zoomend", update);
  update();
  map.on("mousemove", ({ latlng: { lat, lng } }) => {
    $("#position").textContent = `x ${number(Math.floor(lng) + 0)}   y ${number(Math.floor(lat) + 0)}`;
  });
}

export function addPlanes(view) {
  const [[min, max], slider] = [view.about.planes, $("#planes input")];
  if (view.about.shape.length < 3) return;
  const label = () => ($("#planes output").value = `${view.plane} / ${max}`);
  Object.assign(slider, { min, max, value: view.plane });
  slider.oninput = () => {
    view.plane = slider.valueAsNumber;
    remember({ z: view.plane });
    label();
    view.map.fire("planechange");
  };
  label();
  $("#planes").hidden = false;
  listKey(",  .", "Previous or next plane", [",", ".", "pagedown", "pageup"], (key) => {
    slider.stepUp([".", "pageup"].includes(key) ? 1 : -1);
    slider.oninput();
  });
}

/** A small picture of the result with the part in view. It is shown once that part is much smaller. */
export function addLocator({ map, about, api }) {
  const [picture, frame] = $("#locator").children;
  const [[, top, left], [, bottom, right]] = [about.start, about.stop];
  function update() {
    const shown = map.getBounds();
    $("#locator").hidden = !picture.naturalWidth || shown.pad(0.25).contains(boundsOf(about));
    const [across, down] = [(x) => `${(100 * x) / (right - left)}%`, (y) => `${(100 * y) / (bottom - top)}%`];
    Object.assign(frame.style, {
      left: across(shown.getWest() - left),
      width: across(shown.getEast() - shown.getWest()),
    });
    Object.assign(frame.style, {
      top: down(shown.getSouth() - top),
      height: down(shown.getNorth() - shown.getSouth()),
    });
  }
  picture.onload = update;
  picture.src = api.url("thumbnail");
  picture.onclick = ({ offsetX, offsetY }) =>
    map.panTo([top + (offsetY / picture.height) * (bottom - top), left + (offsetX / picture.width) * (right - left)]);
  map.on("move", update);
}
