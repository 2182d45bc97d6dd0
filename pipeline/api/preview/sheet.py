"""The contact sheet: the crop alone, then a panel for each choice of settings."""

import PIL.Image
import PIL.ImageDraw
import PIL.ImageFont

from pipeline.api.preview import Preview
from pipeline.base.geometry import ceil_div
from pipeline.report import pictures

_SIDE, _GAP, _LINE = 384, 12, 19


def contact_sheet(shown: Preview, columns: int) -> PIL.Image.Image:
    """Draw a preview, `columns` panels to a row. Of a stack it shows the plane with the most borders in panel 1."""
    panels, (depth, height, width) = shown.panels, shown.box.shape
    z = int(pictures.borders(panels[0].labels).sum(axis=(1, 2)).argmax())
    values = pictures.shown_values(shown.image, shown.box.section(0, shown.box.start[0] + z))[0]
    zoom = max(_SIDE // max(height, width), 1)
    display = pictures.Display.fit(pictures.shown_info(shown.image), [values[panels[0].unmasked[z]]])
    bare = display.picture(values).resize((width * zoom, height * zoom), PIL.Image.Resampling.NEAREST)

    caption = _LINE * (len(panels[0].settings) + 1) + 4
    across, down = max(bare.width, _SIDE) + _GAP, bare.height + caption + _GAP
    sheet = PIL.Image.new("RGB", (across * (columns + 1) + _GAP, down * ceil_div(len(panels), columns) + _GAP), "white")
    font = PIL.ImageFont.load_default(15)

    def place(row: int, column: int, lines: list[str], overlays: list[PIL.Image.Image]) -> None:
        left, top = _GAP + column * across, _GAP + row * down
        for number, line in enumerate(lines):
            PIL.ImageDraw.Draw(sheet).text((left, top + number * _LINE), line, "black", font)
        sheet.paste(bare, (left, top + caption))
        for overlay in overlays:
            layer = overlay.convert("RGBA").resize(bare.size, PIL.Image.Resampling.NEAREST)
            sheet.paste(layer, (left, top + caption), layer)

    where = ", ".join(f"{axis} {start} to {stop}" for axis, (start, stop) in shown.roi.items() if axis != "z")
    place(0, 0, [where + (f", plane {shown.box.start[0] + z}" if depth > 1 else "")], [])
    for number, panel in enumerate(panels):
        labels = panel.labels[z]
        drawn = pictures.categories(labels, panel.legend) if panel.legend else pictures.outlines(labels, zoom)
        place(
            number // columns,
            1 + number % columns,
            [*panel.settings, panel.count],
            [pictures.mask(panel.unmasked[z]), drawn],
        )
    return sheet
