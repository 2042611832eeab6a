// Pooling of images of type T, added up as Total. A thread writes one pack of channels.

struct Pooling {
    Windows windows;
    const T *source;
    T *target;
    int32_t *places;  // for each result; if sums have them, only the pixel that is named counts
};

// Of equals it takes the first. A NaN beats any number.
extern "C" __global__ void window_max(const Pooling job) {
    const Windows &w = job.windows;
    int64_t number = thread_number();
    const Channels channels(number, w.depth);
    const Point result(number, w.counts);
    if (result.image >= w.images) return;
    const T *image = job.source + result.image * w.pixels() * w.depth + channels.first;
    auto best = filled<Total>(-infinity());
    auto places = filled<int32_t>(-1);
    for_pixels_in(w, result, [&](int64_t, int64_t place) {
        const auto seen = converted<Total>(load(image + place * w.depth, channels.count));
        FOR_EACH_ITEM(i) {
            const Total x = seen.item[i];
            if (x > best.item[i] || x != x || places.item[i] < 0)
                best.item[i] = x, places.item[i] = place;
        }
    });
    const int64_t at = number * w.depth + channels.first;
    store(job.target + at, converted<T>(best), channels.count);
    store(job.places + at, places, channels.count);
}

// Adds the source's pack at `from`, which the window whose results are at `at` sees at `place`.
INLINE void add(Pack<Total> &totals, const Pooling &job, int64_t from, int64_t at, int32_t place,
                int count) {
    const auto terms = converted<Total>(load(job.source + from, count));
    const auto named = job.places ? load(job.places + at, count) : filled(place);
    FOR_EACH_ITEM(i) if (named.item[i] == place) totals.item[i] += terms.item[i];
}

extern "C" __global__ void window_sum(const Pooling job) {
    const Windows &w = job.windows;
    int64_t number = thread_number();
    const Channels channels(number, w.depth);
    const Point result(number, w.counts);
    if (result.image >= w.images) return;
    const int64_t at = number * w.depth + channels.first;
    auto totals = filled<Total>(0);
    for_pixels_in(w, result, [&](int64_t, int64_t place) {
        const int64_t from = (result.image * w.pixels() + place) * w.depth + channels.first;
        add(totals, job, from, at, place, channels.count);
    });
    store(job.target + at, converted<T>(totals), channels.count);
}

extern "C" __global__ void window_spread(const Pooling job) {
    const Windows &w = job.windows;
    int64_t number = thread_number();
    const Channels channels(number, w.depth);
    const Point pixel(number, w.size);
    if (pixel.image >= w.images) return;
    auto totals = filled<Total>(0);
    for_windows_over(w, pixel, [&](int64_t, int64_t result) {
        const int64_t at = result * w.depth + channels.first;
        add(totals, job, at, at, pixel.row * w.size[1] + pixel.column, channels.count);
    });
    store(job.target + number * w.depth + channels.first, converted<T>(totals), channels.count);
}
