// Between images and their patches, [results, groups, taps, depth]. They read T and write Out.

struct Patching {
    Windows windows;
    const T *source;
    Out *target;
};

extern "C" __global__ void unfold(const Patching job) {
    const Windows &w = job.windows;
    int64_t number = thread_number();
    const Channels channels(number, w.depth);
    Out *const target = job.target + number * w.depth + channels.first;
    const int64_t j = digit(number, w.window[1]), i = digit(number, w.window[0]);
    const int64_t channel = digit(number, w.groups) * w.depth + channels.first;
    const Point result(number, w.counts);
    if (result.image >= w.images) return;
    auto pack = filled<T>(0);
    if (const int64_t place = seen_at(w, result, i, j); place >= 0) {
        const int64_t pixel = result.image * w.pixels() + place;
        pack = load(job.source + pixel * w.channels() + channel, channels.count);
    }
    store(target, converted<Out>(pack), channels.count);
}

// The transpose of `unfold`.
extern "C" __global__ void fold(const Patching job) {
    const Windows &w = job.windows;
    int64_t number = thread_number();
    const Channels channels(number, w.depth);
    Out *const target = job.target + number * w.depth + channels.first;
    const int64_t group = digit(number, w.groups);
    const Point pixel(number, w.size);
    if (pixel.image >= w.images) return;
    auto totals = filled<Total>(0);
    for_windows_over(w, pixel, [&](int64_t tap, int64_t result) {
        const int64_t at = ((result * w.groups + group) * w.taps() + tap) * w.depth;
        const auto terms = load(job.source + at + channels.first, channels.count);
        FOR_EACH_ITEM(i) totals.item[i] += terms.item[i];
    });
    store(target, converted<Out>(totals), channels.count);
}
