// Convolution with a group for each channel. Here `depth` is the number of outputs that a group
// has, so the filters are [groups, depth, taps]. A thread takes a pack of groups at one depth.

struct Depthwise {
    Windows windows;
    const T *first, *second;
    Out *target;
    int64_t run;  // how many results go into one part of the filters' gradient
};

INLINE void add_product(Pack<Total> &totals, const Pack<T> &a, const Pack<T> &b) {
    FOR_EACH_ITEM(i) totals.item[i] = fma(Total(a.item[i]), Total(b.item[i]), totals.item[i]);
}

// A pack of groups, with one output of each, in the three kinds of array.
struct Outputs {
    const Windows &w;
    Channels groups;
    int64_t depth;

    INLINE Pack<T> of_pixel(const T *x, int64_t pixel) const {
        return load(x + pixel * w.groups + groups.first, groups.count);
    }
    INLINE Pack<T> of_result(const T *y, int64_t result) const {
        return load(y + result * w.channels() + first(), groups.count, w.depth * sizeof(T));
    }
    INLINE Pack<T> of_tap(const T *filters, int64_t tap) const {
        const int64_t step = w.depth * w.taps() * sizeof(T);
        return load(filters + first() * w.taps() + tap, groups.count, step);
    }
    INLINE int64_t first() const { return groups.first * w.depth + depth; }
};

extern "C" __global__ void convolution(const Depthwise job) {
    const Windows &w = job.windows;
    int64_t number = thread_number();
    const Channels groups(number, w.groups);
    const Outputs outputs{w, groups, digit(number, w.depth)};
    const Point result(number, w.counts);
    if (result.image >= w.images) return;
    auto totals = filled<Total>(0);
    for_pixels_in(w, result, [&](int64_t tap, int64_t place) {
        const auto seen = outputs.of_pixel(job.first, result.image * w.pixels() + place);
        add_product(totals, seen, outputs.of_tap(job.second, tap));
    });
    Out *const target = job.target + number * w.channels() + outputs.first();
    store(target, converted<Out>(totals), groups.count, w.depth * sizeof(Out));
}

extern "C" __global__ void to_images(const Depthwise job) {
    const Windows &w = job.windows;
    int64_t number = thread_number();
    const Channels groups(number, w.groups);
    const Point pixel(number, w.size);
    if (pixel.image >= w.images) return;
    auto totals = filled<Total>(0);
    for_windows_over(w, pixel, [&](int64_t tap, int64_t result) {
        for (Outputs each{w, groups, 0}; each.depth < w.depth; each.depth++)
            add_product(totals, each.of_result(job.first, result), each.of_tap(job.second, tap));
    });
    store(job.target + number * w.groups + groups.first, converted<Out>(totals), groups.count);
}

// Writes one gradient for each run of results. A reduction then adds those up.
extern "C" __global__ void to_filters(const Depthwise job) {
    const Windows &w = job.windows;
    int64_t number = thread_number();
    const Channels groups(number, w.groups);
    const Outputs outputs{w, groups, digit(number, w.depth)};
    const int64_t j = digit(number, w.window[1]), i = digit(number, w.window[0]), part = number;
    const int64_t start = part * job.run, stop = min(start + job.run, w.images * w.results());
    if (start >= stop) return;
    auto totals = filled<Total>(0);
    for (int64_t at = start; at < stop; at++) {
        const Point result(at, w.counts);
        if (const int64_t place = seen_at(w, result, i, j); place >= 0) {
            const auto seen = outputs.of_pixel(job.first, result.image * w.pixels() + place);
            add_product(totals, seen, outputs.of_result(job.second, at));
        }
    }
    Out *const target = job.target + (part * w.channels() + outputs.first()) * w.taps();
    store(target + i * w.window[1] + j, converted<Out>(totals), groups.count,
          w.depth * w.taps() * sizeof(Out));
}
