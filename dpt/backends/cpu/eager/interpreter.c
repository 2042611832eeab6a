/* A Body (see ../loops/loop.h) that computes any expression, so a new one needs no build. It calls
   a loop for each op, on chunks that stay in the first-level cache. Its first operand is its
   program, whose structures are mirrored in interpreter.py. */

enum { CHUNK = 256, MOST_PLACES = 128 };

typedef struct {
    void (*body)(int64_t count, char **operands);
    uint8_t places[8]; /* of its inputs, and then of its result */
} Instruction;

/* The places are the other operands, of which the last is the result, and then registers. */
typedef struct {
    int64_t operands, registers, instructions;
    uint8_t itemsizes[MOST_PLACES], is_scalar[MOST_PLACES];
    Instruction code[MOST_PLACES];
} Program;

#define FILL(T) for (int i = 0; i < CHUNK; i++) ((T *)chunk)[i] = *(const T *)number

static char *filled(char *restrict chunk, const char *restrict number, int itemsize) {
    if (itemsize == 1) FILL(uint8_t);
    else if (itemsize == 2) FILL(uint16_t);
    else if (itemsize == 4) FILL(uint32_t);
    else FILL(uint64_t);
    return chunk;
}

void KERNEL(int64_t count, char **operands) {
    const Program *program = (const Program *)*operands++;
    const int64_t all = program->operands + program->registers;
    static _Thread_local _Alignas(64) char memory[MOST_PLACES][CHUNK * 8 + 64]; /* off the stack */
    char *places[MOST_PLACES];
    for (int64_t k = 0; k < all; k++)
        places[k] = k >= program->operands  ? memory[k]
                    : program->is_scalar[k] ? filled(memory[k], operands[k], program->itemsizes[k])
                                            : operands[k];
    for (; count > 0; count -= CHUNK) {
        for (int64_t i = 0; i < program->instructions; i++) {
            const uint8_t *own = program->code[i].places;
            char *chunks[] = {places[own[0]], places[own[1]], places[own[2]], places[own[3]]};
            program->code[i].body(count < CHUNK ? count : CHUNK, chunks);
        }
        for (int64_t k = 0; k < program->operands; k++)
            if (!program->is_scalar[k]) places[k] += CHUNK * program->itemsizes[k];
    }
}
