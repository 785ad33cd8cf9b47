/* Chains of elementwise operations and reductions along the last axis, run as one kernel.
 *
 * The tensors are cut into tiles that fit the first-level cache, and the whole chain is applied to
 * one tile after another. Each operation is rounded as it would be alone, so fusing changes no bit.
 */
#ifndef NNOPS_FUSED_H
#define NNOPS_FUSED_H

#include "kernel.h"

/* In a tile a float is itself, a boolean is 32 bits of ones or zeros, and any integer is int64. */
#define EACH_OPERATION(X)                                                                         \
    X(load) X(store) X(expand)                                                                    \
    X(sum) X(blocked_sum) X(softmax) X(log_softmax) /* along each row */                          \
    X(add) X(subtract) X(multiply) X(divide) X(maximum) X(minimum) X(negative) X(abs) X(sign)     \
    X(relu) X(exp) X(tanh) X(sigmoid) X(less) X(less_equal) X(equal) X(and) X(or) X(not) X(where) \
    X(bool_equal) X(float_to_bool) X(bool_to_float) X(canonical)                                  \
    X(sqrt) /* this and those after it take no uniform operands */                                \
    X(floor) X(round) X(log) X(log1p) X(expm1) X(erf) X(sin) X(cos) X(power) X(floor_divide)      \
    X(mod) X(int_less) X(int_less_equal) X(int_equal) X(int_to_float) X(int_to_bool)              \
    X(int_add) /* this and those after it give integers */                                        \
    X(int_subtract) X(int_multiply) X(int_floor_divide) X(int_mod) X(int_maximum) X(int_minimum)  \
    X(int_negative) X(int_abs) X(int_sign) X(int_relu) X(int_where) X(float_to_int)               \
    X(bool_to_int) X(int_to_int)

#define AS_OPERATION(name) DO_##name,
typedef enum { EACH_OPERATION(AS_OPERATION) OPERATIONS } Operation;

#define EACH_TYPE(X) X(float32) X(boolean) X(uint8) X(int8) X(int16) X(int32) X(int64)
#define AS_TYPE(name) TYPE_##name,
typedef enum { EACH_TYPE(AS_TYPE) TYPES } Type;

enum {
    TILE = 512,     /* elements */
    UNIFORM = 64,   /* copies of a value that is the same throughout a tile */
    MAX_LINKS = 256,
};

/* One link of a chain. */
typedef struct {
    int32_t operation, type; /* of its result */
    int32_t per_row;         /* whether that has one value for each row */
    int32_t slot;            /* the scratch that it is written to ... */
    int32_t output;          /* ... or if this is not negative, the output */
    int32_t operands[3];     /* earlier links, or -1. Of a load, the input. */
} Link;

/* Operand i is the inputs' i in `layout`. Outputs are contiguous. */
typedef struct {
    const Link *links;
    size_t length, slots, cost;
    Layout layout;
    const char *inputs[MAX_OPERANDS];
    char *outputs[MAX_OPERANDS];
    bool keeps_rows; /* whether a tile must hold whole rows */
} Chain;

typedef enum { FUSED_DONE, FUSED_NO_MEMORY, FUSED_DIVIDED_BY_ZERO } Outcome;

Outcome run_chain(Chain *, int threads);

/* What a thread knows of the tiles that it is working on. */
typedef struct Tiles {
    const Chain *chain;
    size_t rows, columns;             /* of the whole */
    size_t height, width, across;     /* of a tile, and how many make up a row */
    size_t slot_bytes;
    bool is_constant[MAX_OPERANDS];   /* whether an input is the same in every tile */
} Tiles;

#endif
