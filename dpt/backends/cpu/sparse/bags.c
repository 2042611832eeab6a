/* Embedding bags, and their gradient, which is a bag of samples for each row. */

#include "bags.h"

/* Into the start of `spare`. */
OUTLINED void count_uses(const Bags bags) {
    memset(bags.spare, 0, bags.table_rows * sizeof *bags.spare);
    FOR_EACH_USE(bags) bags.spare[row]++;
}

static int has_long_row(const Bags bags) {
    int found = 0;
    for (int64_t i = 0; i < bags.table_rows; i++) found |= bags.spare[i] > LONGEST_PLAIN_SUM;
    return found;
}

/* The same without `count_uses`, whose passes over a large table would outweigh a few tokens. */
OUTLINED int uses_long_row(const Bags bags) {
    int found = 0;
    FOR_EACH_USE(bags) bags.spare[row] = 0;
    FOR_EACH_USE(bags) found |= ++bags.spare[row] > LONGEST_PLAIN_SUM;
    return found;
}

/* Each row of the table is the bag of the samples that use it. Listing those first lets a row be
   written once, and not once for each of its tokens. Their uses must have been counted. */
OUTLINED Bags inverted(const Bags bags) {
    int64_t *marks = bags.spare, *users = bags.spare + bags.table_rows, total = 0;
    for (int64_t row = 0; row < bags.table_rows; row++) {
        const int64_t uses = marks[row];
        marks[row] = total;
        total += uses;
    }
    FOR_EACH_USE(bags) users[marks[row]++] = sample;
    for (int64_t row = bags.table_rows - 1; row > 0; row--) marks[row] -= marks[row - 1];
    return (Bags){.is_double = bags.is_double, .is_reverse = 1,
                  .samples = bags.table_rows, .tokens = total, .table_rows = bags.samples,
                  .row_bytes = bags.row_bytes, .ids = users, .lengths = marks,
                  .table = bags.pooled, .pooled = bags.table};
}

void dpt_bags(const Bags *bags) {
    const int is_wide = bags->row_bytes >= STRIP_BYTES;
    if (bags->is_reverse) {
        enum { ROWS_PER_TOKEN = 16 };
        const int has_few_tokens = bags->tokens * ROWS_PER_TOKEN < bags->table_rows;
        if (bags->spare && has_few_tokens && !uses_long_row(*bags)) return add_in_memory(*bags, 1);
        if (bags->spare) count_uses(*bags);
        if (!bags->spare || !((is_wide && bags->is_worth_inverting) || has_long_row(*bags)))
            return add_in_memory(*bags, 1);
    }
    add_samples(bags->is_reverse ? inverted(*bags) : *bags);
}
