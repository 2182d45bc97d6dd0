// The layout of a tile in shared memory, for filter_tiled.cu. pipeline/backends/gpu/filter.py sets the constants.
//
// A cell holds the features of CELL_X pixels of a row. A window is COLUMNS x ROWS lines of LINE cells, along y in 2-D
// and along z in 3-D. Centres lie anywhere, so lanes that read their windows in the same order would collide in the
// memory banks. Each starts at another line instead, chosen by address: at every step the lanes read different banks.

#if RANGE_STEPS != 64
#error "the sums of a window need 64 steps in a range radius"
#endif

#define ROW_CELLS (HELD_X / CELL_X)
#define CELLS (HELD_Z * HELD_Y * ROW_CELLS)
#define STRIDE (AXES == 3 ? HELD_Y * ROW_CELLS : ROW_CELLS)  // along a line

// In 3-D the table of reaches is laid out as the half lengths are. In 2-D it has room to span a whole window, from
// LEFTMOST before the centre, and so needs no absolute value and no limit.
#define LEFTMOST (RADIUS_X + SUBPIXELS)
#define REACHES (AXES == 3 ? (RADIUS_Y + 1) * (RADIUS_X + 1) : SUBPIXELS * (CELL_X * COLUMNS + 1) + 1)

// Half a line's length, in 1/16 pixel.
#if LINE < 32
typedef u8 Reach;
#else
typedef u16 Reach;
#endif

typedef struct {
    int column, row;  // in the window
    int cell;         // its first, in the tile
} Line;

// The first pixel of the cells that hold a centre's window, from the centre's own pixel.
FUNCTION Vec window_offset(Vec pixel, const Centre* centre) {
    const int x = window_start(centre->at.x, RADIUS_X);
    return vec(AXES == 3 ? window_start(centre->at.z, RADIUS_Z) : 0, window_start(centre->at.y, RADIUS_Y),
               x - ((pixel.x + x) & (CELL_X - 1)));
}

FUNCTION bool is_held(Vec corner) {
    const Vec window = AXES == 3 ? vec(LINE, ROWS, CELL_X * COLUMNS) : vec(1, LINE, CELL_X * COLUMNS);
    return contains(minus(vec(HELD_Z + 1, HELD_Y + 1, HELD_X + 1), window), corner);
}

// A line of the window at `corner`. Lanes with consecutive turns get lines in consecutive banks.
FUNCTION Line line_for(u32 turn, Vec corner) {
    const u32 left = (u32)corner.x / CELL_X, top = corner.z * HELD_Y + corner.y;
    const u32 column = (turn - left) & (COLUMNS - 1), x = left + column;
    const u32 row = (ROW_STEP * (turn / COLUMNS - x / COLUMNS) - top) & (ROWS - 1);
    const Line line = {(int)column, (int)row, (int)((top + row) * ROW_CELLS + x)};
    return line;
}

// The half length that an entry in the table of reaches stands for.
FUNCTION int half_length_for(int entry) { return AXES == 3 ? entry : min(magnitude(entry - LEFTMOST), RADIUS_X); }

// The reach of the line of pixels that is so far from the centre's own pixel.
FUNCTION u32 reach_at(LOCAL const Reach* reaches, const Centre* centre, int y, int x) {
    if (AXES == 2) return reaches[SUBPIXELS * x - centre->at.x + LEFTMOST];
    const int across = min(magnitude(SUBPIXELS * x - centre->at.x), RADIUS_X);
    return reaches[across + (RADIUS_X + 1) * min(magnitude(SUBPIXELS * y - centre->at.y), RADIUS_Y)];
}

// The centre's place along the lines of its window, in 1/16 pixel.
FUNCTION int along_line(const Centre* centre, Vec first) {
    return AXES == 3 ? centre->at.z - SUBPIXELS * first.z : centre->at.y - SUBPIXELS * first.y;
}

// The sum of some pixels' offsets, from the sums of their places in their lines, and in the window's rows and columns.
FUNCTION Vec offsets_of(Vec first, int count, int places, int rows, int columns) {
    return vec(first.z * count + places, first.y * count + (AXES == 3 ? rows : places), first.x * count + columns);
}
