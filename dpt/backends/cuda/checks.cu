// The report of a step's first failed check, which spares the host a wait at every check.

struct Report {
    int64_t check;  // from 1; loops that write state look at this word
    int64_t has_culprit;
    char culprit[8];
};

struct Check {
    Report *report;
    const char *failures;  // the count over all workers
    int64_t is_double, number, count, itemsize;
    Cursor<2> start;  // the marks of the bad elements, and the elements
    Axes<8, 2> axes;
};

// One thread will do: it has work only in a step that fails.
extern "C" __global__ void note_failure(const Check check) {
    Report &report = *check.report;
    const bool passed = check.is_double ? *(const double *)check.failures == 0
                                        : *(const float *)check.failures == 0;
    if (passed || report.has_culprit || (report.check && report.check != check.number)) return;
    report.check = check.number;
    for (int64_t i = 0; i < check.count && !report.has_culprit; i++) {
        const auto element = advanced(check.start, check.axes, i);
        report.has_culprit = *element.at[0];
        for (int byte = 0; byte < check.itemsize; byte++) report.culprit[byte] = element.at[1][byte];
    }
}
