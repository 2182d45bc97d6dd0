"""The bounds under which every integer sum and key is exact. The manual lists them for users."""

MAX_PIXELS = 2**40
MAX_AXIS = 2**23  # with MAX_PIXELS, a sum of coordinates fits int64
MAX_CHANNELS = 512
MAX_FEATURE = 2**26  # in steps; with MAX_CHANNELS, a squared distance fits int64
MAX_RADIUS = 64  # pixels; the integer ellipsoid of three such radii fits int64
MAX_MIN_SIZE = 1_000_000
MAX_WINDOW = 2**29  # pixels in a chunk and its halo; an edge's number fits int32
MIN_CHUNK = 16
