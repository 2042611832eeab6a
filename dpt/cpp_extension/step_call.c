/* A custom op as one link in a step's chain of calls. It is mirrored in step_call.py. */

#include <stdint.h>
#include <string.h>

typedef struct {
    void (*function)(const void *);
    const void *argument;
} Copy;

typedef struct {
    void *data;
    int64_t bytes;
} Span;

typedef struct {
    int64_t copy_count, output_count;
    const Copy *copies; /* of the inputs that are not dense */
    const Span *outputs;
    int (*invoke)(const void *); /* null if there is nothing to compute */
    const void *call;
    const char *note;
    void *failures;
    int64_t is_double;
} StepCall;

void dpt_step_call(const StepCall *step) {
    for (int64_t i = 0; i < step->output_count; i++)
        memset(step->outputs[i].data, 0, step->outputs[i].bytes);
    if (!step->invoke || *step->note) return; /* or an earlier shard has failed */
    for (int64_t i = 0; i < step->copy_count; i++)
        step->copies[i].function(step->copies[i].argument);
    if (!step->invoke(step->call)) return;
    if (step->is_double) *(double *)step->failures = 1;
    else *(float *)step->failures = 1;
}
