"""The viewer's page and server, as a user and a script reach them."""

import http.client
import io
import json
from urllib.parse import parse_qsl, quote, urlencode, urlsplit

import numpy as np
import PIL.Image


def ask(address, path, body=None, **headers):
    """The status and the body of an answer. `path` follows the host."""
    connection = http.client.HTTPConnection(urlsplit(address).netloc)
    connection.request("GET" if body is None else "POST", path, body, headers)
    with connection.getresponse() as response:
        answer = response.status, response.read()
    connection.close()
    return answer


def token_of(address):
    return address.partition("token=")[2]


def get(address, name, **values):
    return ask(address, f"/{token_of(address)}/results/0/{name}?with={quote(json.dumps(values))}")


def post(address, name, /, **values):
    status, body = ask(address, f"/{token_of(address)}/results/0/{name}", json.dumps(values))
    return json.loads(body) if status in (200, 422) else {"status": status}


def pixels_of(picture):
    return np.asarray(PIL.Image.open(io.BytesIO(picture)).convert("RGBA")).astype(int)


class Page:
    """Playwright's page, with places in level-0 pixels of the image."""

    def __init__(self, page, served):
        self._page, self._served, self._problems, self._servers = page, served, [], set()
        self._listeners = {
            "pageerror": lambda error: self._problems.append(error),
            "request": lambda each: self._note(each.url),
        }

    def __enter__(self):
        for event, listener in self._listeners.items():
            self._page.on(event, listener)
        return self

    def __exit__(self, *_):
        self._page.goto("about:blank")
        for event, listener in self._listeners.items():
            self._page.remove_listener(event, listener)
        assert not self._problems, [getattr(problem, "stack", problem) for problem in self._problems]

    def __getattr__(self, name):
        return getattr(self._page, name)

    def _note(self, url):
        if urlsplit(url).netloc not in self._servers:
            self._problems.append(url)

    def visit(self, address, **state):
        self._servers.add(urlsplit(address).netloc)
        self._page.goto(f"{address}#{urlencode(state)}")

    def open(self, folder, image=None, /, **state):
        """Serve a result, and show it with this state in the address."""
        self.address = self._served(folder, image)
        self.visit(self.address, **state)
        self.settle()

    def settle(self):
        """Wait until every tile is drawn."""
        self.wait_for_selector("#map[aria-busy=false] .leaflet-layer:not(.overlay) canvas", state="attached")
        self.evaluate("new Promise(requestAnimationFrame)")
        self.wait_for_selector("#map[aria-busy=false]:not(:has(.leaflet-zoom-anim))")

    def until(self, selector, text):
        self.locator(selector).filter(has_text=text).first.wait_for()

    def state(self, **wanted):
        """The state in the address, once it has the `wanted` values."""
        wanted = {"zoom": None} | wanted
        for _ in range(500):
            state = dict(parse_qsl(urlsplit(self.evaluate("location.href")).fragment))
            if all(key in state and value in (None, state[key]) for key, value in wanted.items()):
                return state
            self.wait_for_timeout(20)
        raise AssertionError(f"the address has {state}")

    def place(self, x, y):
        """Where a point of the image is on the screen."""
        state, box = self.state(), self.locator("#map").bounding_box()
        scale = 2 ** float(state["zoom"])
        return (
            box["x"] + box["width"] / 2 + (x - float(state["x"])) * scale,
            box["y"] + box["height"] / 2 + (y - float(state["y"])) * scale,
        )

    def click_at(self, x, y):
        self.mouse.click(*self.place(x, y))

    def drag(self, *points):
        first, *others = (self.place(*point) for point in points)
        self.mouse.move(*first)
        self.mouse.down()
        for place in others:
            self.mouse.move(*place)
        self.mouse.up()

    def shown(self, left, top, right, bottom):
        """The colours on the screen over a rectangle of the image."""
        self.settle()
        (x0, y0), (x1, y1) = self.place(left, top), self.place(right, bottom)
        return pixels_of(self.screenshot(clip={"x": x0, "y": y0, "width": x1 - x0, "height": y1 - y0}))[..., :3]

    def row(self, title):
        """The row that the inspector shows under a title, as numbers or text."""
        fold = self.locator("#inspector details").filter(has=self.get_by_text(title, exact=True))
        fold.wait_for()
        values = [text.replace(",", "") for text in fold.locator("dd").all_text_contents()]
        values = [value if value[0].isalpha() else float(value) for value in values]
        return dict(zip(fold.locator("dt").all_text_contents(), values, strict=True))
