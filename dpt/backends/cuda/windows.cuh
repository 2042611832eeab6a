// The geometry of windows on dense images, [images, height, width, groups, depth].

struct Windows {
    int64_t images, size[2], counts[2], groups, depth;
    int64_t window[2], stride[2], padding[2], dilation[2];  // the padding is that above and left

    INLINE int64_t channels() const { return groups * depth; }
    INLINE int64_t taps() const { return window[0] * window[1]; }
    INLINE int64_t pixels() const { return size[0] * size[1]; }
    INLINE int64_t results() const { return counts[0] * counts[1]; }
};

// Takes the next digit off a number whose bases vary.
INLINE int64_t digit(int64_t &number, int64_t base) {
    const int64_t rest = number % base;
    number /= base;
    return rest;
}

// One pack out of so many channels.
struct Channels {
    int64_t first;
    int count;

    INLINE Channels(int64_t &number, int64_t channels) {
        first = digit(number, (channels + PACK - 1) / PACK) * PACK;
        count = channels - first < PACK ? channels - first : PACK;
    }
};

// A pixel or a result, from its number among those of all images.
struct Point {
    int64_t image, row, column;

    INLINE Point(int64_t number, const int64_t (&size)[2]) {
        column = digit(number, size[1]);
        row = digit(number, size[0]);
        image = number;
    }
};

// The number, within its image, of the pixel that a window sees at (i, j); -1 for padding.
INLINE int64_t seen_at(const Windows &w, const Point &result, int64_t i, int64_t j) {
    const int64_t row = result.row * w.stride[0] + i * w.dilation[0] - w.padding[0];
    const int64_t column = result.column * w.stride[1] + j * w.dilation[1] - w.padding[1];
    const bool is_inside = 0 <= row && row < w.size[0] && 0 <= column && column < w.size[1];
    return is_inside ? row * w.size[1] + column : -1;
}

// Calls visit(tap, number within the image) for each pixel of a window, in reading order.
template <class Visit>
INLINE void for_pixels_in(const Windows &w, const Point &result, Visit visit) {
    for (int64_t i = 0; i < w.window[0]; i++)
        for (int64_t j = 0; j < w.window[1]; j++)
            if (const int64_t place = seen_at(w, result, i, j); place >= 0)
                visit(i * w.window[1] + j, place);
}

// Calls visit(tap, window) for each window that sees this place along an axis, by rising tap.
template <int AXIS, class Visit>
INLINE void for_windows_along(const Windows &w, int64_t place, Visit visit) {
    const int64_t padded = place + w.padding[AXIS], gap = w.dilation[AXIS];
    for (int64_t window = min(padded / w.stride[AXIS], w.counts[AXIS] - 1); window >= 0; window--) {
        const int64_t offset = padded - window * w.stride[AXIS];
        if (offset > (w.window[AXIS] - 1) * gap) break;
        if (offset % gap == 0) visit(offset / gap, window);
    }
}

// Calls visit(tap, number among all results) for each window that sees a pixel. Gradients are
// gathered this way, since scattering them would take atomics.
template <class Visit>
INLINE void for_windows_over(const Windows &w, const Point &pixel, Visit visit) {
    for_windows_along<0>(w, pixel.row, [&](int64_t i, int64_t row) {
        for_windows_along<1>(w, pixel.column, [&](int64_t j, int64_t column) {
            visit(i * w.window[1] + j, (pixel.image * w.counts[0] + row) * w.counts[1] + column);
        });
    });
}
