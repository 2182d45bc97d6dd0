// The picture under the overlays, with its channels and their contrast.

import { recall, remember } from "./address.js";
import { $, choice, element, name, row, text } from "./dom.js";
import { boundsOf } from "./map.js";
import { tileLayer } from "./tiles.js";

const CAPTIONS = { input: "Input", means: "Mean colours", filtered: "Filtered" };

/** Take the shown channels from the address, where each is number:colour:low:high. */
function recallChannels(channels) {
  if (recall("channels") === null) return;
  for (const channel of channels) channel.shown = false;
  for (const [number, colour, low, high] of recall("channels")
    .split(",")
    .map((each) => each.split(":"))) {
    const channel = channels.find((each) => String(each.number) === number);
    if (channel && /^[0-9a-f]{6}$/.test(colour) && Number.isFinite(high - low)) {
      Object.assign(channel, { shown: true, colour: `#${colour}`, low: +low, high: +high });
    }
  }
}

/** The complete result as a window. */
function overview({ about: { start, stop }, plane }) {
  const zoom = Math.min(Math.log2(1024 / Math.max(stop[1] - start[1], stop[2] - start[2])), 0);
  const [height, width] = [1, 2].map((axis) => Math.ceil((stop[axis] - start[axis]) * 2 ** zoom));
  return { plane, top: start[1], left: start[2], zoom, height, width };
}

/** Add the controls of a channel. Returns a function that finds its contrast, if it is shown and has none. */
function channelControls(view, channel, changed) {
  const ends = Object.entries({ low: "Black", high: "Full" }).map(([end, caption]) => {
    const oninput = ({ target }) =>
      Number.isFinite(target.valueAsNumber) && set({ [end]: target.valueAsNumber }, target);
    const inputs = ["range", "number"].map((type) =>
      element("input", { type, step: "any", oninput, "aria-label": `${caption} of ${channel.name}` }),
    );
    return { end, inputs, line: row(text("caption", caption), ...inputs) };
  });
  const details = element("div", { className: "details", hidden: true }, ...ends.map(({ line }) => line));

  function set(values, source) {
    Object.assign(channel, values);
    const digits = Math.min(Math.max(2 - Math.floor(Math.log10(channel.most - channel.least)), 0), 20);
    for (const { end, inputs } of ends) {
      if (source?.type !== "number") channel[end] = +channel[end].toFixed(digits);
      Object.assign(inputs[0], {
        min: Math.min(channel.least, channel.low),
        max: Math.max(channel.most, channel.high),
      });
      inputs.filter((input) => input !== source).forEach((input) => (input.value = channel[end]));
    }
    changed();
  }
  const measure = (window) => view.api.get("contrast", { channel: channel.number, ...window });
  async function prepare() {
    if (channel.shown && channel.most === undefined) {
      const found = channel.true_colour ? { least: 0, low: 0, high: 255, most: 255 } : await measure(overview(view));
      set({ ...found, ...channel });
    }
    details.hidden = !channel.shown || (channel.true_colour && !channel.opened);
    auto.hidden = !channel.shown;
    auto.textContent = details.hidden ? "Adjust" : "Auto";
    changed();
  }

  const auto = element("button", { className: "quiet", title: "Auto fits the contrast to the part in view" });
  auto.onclick = async () => {
    if (!details.hidden) set(await measure(view.window()));
    channel.opened = true;
    return prepare();
  };
  const box = element("input", { type: "checkbox", checked: channel.shown });
  box.onchange = () => prepare((channel.shown = box.checked));
  const colour = element("input", { type: "color", value: channel.colour, "aria-label": `Colour of ${channel.name}` });
  colour.oninput = () => changed((channel.colour = colour.value));
  const heading = row(element("label", { className: "row grow" }, box, name(channel.name)), auto, colour);
  $("#channels").append(element("div", {}, heading, details));
  return prepare;
}

export async function addPicture(view) {
  const { about, map } = view;
  if (about.missing) {
    const instead = about.means_of
      ? `The ${about.means_of} are drawn in their mean colours.`
      : "Only the layers are drawn.";
    const advice = "If it has moved, start the viewer with --input PATH.";
    Object.assign($("#missing"), {
      hidden: false,
      textContent: `The input is not shown: ${about.missing}. ${instead} ${advice}`,
    });
  }
  if (!about.pictures.length) return;

  let picture = about.pictures.includes(recall("picture")) ? recall("picture") : about.pictures[0];
  const shown = () => about.channels.filter((channel) => channel.shown && channel.most !== undefined);
  const displays = () => shown().map(({ number, colour, low, high }) => [number, colour, low, high]);
  const layer = tileLayer(view, "picture", () => ({ picture, displays: displays() }), {
    bounds: boundsOf(about.whole),
  });
  function changed() {
    view.channels = shown().map((channel) => channel.number);
    if (!map.hasLayer(layer)) return;
    remember({ picture, channels: displays().map((each) => each.join(":").replace("#", "")) });
    layer.repaint();
  }

  if (about.pictures.length > 1) {
    const captions = Object.fromEntries(about.pictures.map((each) => [each, CAPTIONS[each]]));
    $("#pictures").append(choice(captions, picture, (chosen) => changed((picture = chosen))));
  }
  recallChannels(about.channels);
  await Promise.all(about.channels.map((channel) => channelControls(view, channel, changed)()));
  layer.addTo(map);
}
