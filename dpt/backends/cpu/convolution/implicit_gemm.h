/* What the algorithms share: scratch memory, and a product whose left operand is read where it
   lies, by tables of offsets. The order of each sum depends on nothing but the step's number. */

enum { PANEL = TILE_COLUMNS, MOST_DEPTH = 320 };

/* A bump allocator over a job's scratch memory. Starting from null, it measures the need. */
typedef struct {
    uintptr_t next;
} Arena;

static void *take(Arena *arena, int64_t words) {
    void *part = (void *)arena->next;
    arena->next += round_up(words * 4, 64);
    return part;
}

static Accumulator take_accumulator(Arena *arena, float *sums, int64_t size) {
    return (Accumulator){sums, take(arena, 2 * size), size};
}

static void fill_multiples(int32_t *table, int64_t count, int64_t step) {
    for (int64_t i = 0; i < count; i++) table[i] = i * step;
}

/* Element (i, k) is data[rows[i] + steps[k]]. */
typedef struct {
    const float *data;
    const int32_t *rows, *steps;
} Operand;

/* Row i starts at data[rows[i]]. Rows may overlap if they are added to. */
typedef struct {
    float *data;
    const int32_t *rows;
    int64_t width;
    int adds;
} Target;

static void write_narrow(float *data, const int32_t *rows, int height, int64_t width, int adds,
                         const float *tile) {
    typedef float Four __attribute__((vector_size(16), aligned(4)));
    for (int i = 0; i < height; i++, tile += PANEL) {
        float *out = data + rows[i];
        int64_t j = 0;
        for (; j + 4 <= width; j += 4)
            *(Four *)(out + j) = *(Four *)(tile + j) + (adds ? *(Four *)(out + j) : (Four){0});
        for (; j < width; j++) out[j] = tile[j] + (adds ? out[j] : 0);
    }
}

INLINE void offset_tile(const int height, Operand a, int64_t top, int64_t depth,
                        const Vector *panel, Target c) {
    Vector sums[TILE_ROWS][2];
    const float *rows[TILE_ROWS];
    UNROLLED for (int i = 0; i < height; i++) {
        rows[i] = a.data + a.rows[top + i];
        __asm__("" : "+r"(rows[i])); /* one register each, so that an address is one sum */
        sums[i][0] = sums[i][1] = (Vector){0};
    }
    _Pragma("GCC unroll 4") for (int64_t k = 0; k < depth; k++) {
        const int64_t step = a.steps[k];
        UNROLLED for (int i = 0; i < height; i++) {
            sums[i][0] += rows[i][step] * panel[2 * k];
            sums[i][1] += rows[i][step] * panel[2 * k + 1];
        }
    }
    _Alignas(64) float narrow[TILE_ROWS][PANEL];
    UNROLLED for (int i = 0; i < height; i++) {
        Vector *out = (Vector *)(c.width < PANEL ? narrow[i] : c.data + c.rows[top + i]);
        if (c.adds && c.width >= PANEL) sums[i][0] += out[0], sums[i][1] += out[1];
        out[0] = sums[i][0], out[1] = sums[i][1];
    }
    if (c.width < PANEL) write_narrow(c.data, c.rows + top, height, c.width, c.adds, *narrow);
}

/* So many steps at a time that their part of the panel stays in the first-level cache. */
static void multiply(Operand a, int64_t rows, int64_t depth, const float *panel, Target c) {
    const int64_t parts = (depth + MOST_DEPTH - 1) / MOST_DEPTH, part = (depth + parts - 1) / parts;
    for (; depth > 0; depth -= part, a.steps += part, panel += part * PANEL, c.adds = 1) {
        const int64_t steps = least(part, depth);
        const Vector *right = (const Vector *)panel;
        for (int64_t top = 0, left; (left = rows - top);) {
            if (left >= 6 && left != 8) offset_tile(6, a, top, steps, right, c), top += 6;
            else if (left >= 4) offset_tile(4, a, top, steps, right, c), top += 4;
            else if (left == 3) offset_tile(3, a, top, steps, right, c), top += 3;
            else offset_tile(1, a, top, steps, right, c), top += 1;
        }
    }
}

/* A copy of one image with its padding written out, as far as the windows reach. */
typedef struct {
    float *data;
    int64_t height, width, size;
    int32_t *windows; /* the offset of each */
    int32_t *taps;    /* and of each element within one, for the first group */
} Padded;

static int64_t reach(Axis axis) {
    const int64_t last = (axis.count - 1) * axis.stride + (axis.window - 1) * axis.dilation;
    return last < axis.before + axis.size ? axis.before + axis.size : last + 1;
}

static Padded take_padded(const Job *job, Arena *arena) {
    Padded image = {.height = reach(job->down), .width = reach(job->across)};
    image.size = image.height * image.width * job->channels;
    image.data = take(arena, image.size);
    image.windows = take(arena, window_count(job));
    image.taps = take(arena, filter_size(job));
    return image;
}

static void set_up_padded(const Job *job, Padded image) {
    const Axis down = job->down, across = job->across;
    memset(image.data, 0, image.size * sizeof(float));
    for (int64_t i = 0; i < down.count; i++)
        for (int64_t j = 0; j < across.count; j++)
            *image.windows++ = (i * down.stride * image.width + j * across.stride) * job->channels;
    for (int64_t i = 0, channels = job->channels / job->groups; i < down.window; i++)
        for (int64_t j = 0; j < across.window; j++)
            for (int64_t c = 0; c < channels; c++)
                *image.taps++ =
                    (i * down.dilation * image.width + j * across.dilation) * job->channels + c;
}

INLINE float *padded_line(const Job *job, Padded image, int64_t row) {
    const int64_t pixel = (row + job->down.before) * image.width + job->across.before;
    return image.data + pixel * job->channels;
}

static void read_image(const Job *job, Padded image, int64_t n) {
    const int64_t line = job->across.size * job->channels;
    for (int64_t row = 0; row < job->down.size; row++)
        memcpy(padded_line(job, image, row), image_of(job, n) + row * line, line * sizeof(float));
}

/* And leaves the copy all zeros. */
static void write_image(const Job *job, Padded image, int64_t n) {
    const int64_t line = job->across.size * job->channels;
    for (int64_t row = 0; row < job->down.size; row++)
        memcpy(image_of(job, n) + row * line, padded_line(job, image, row), line * sizeof(float));
    memset(image.data, 0, image.size * sizeof(float));
}
