/* One source for every instruction set. Each isa_*.c sets a few macros and includes this file. */
#include "simd.h"

#include "activations.h"
#include "elementary.h"

#include "cells.h"
#include "elementwise.h"
#include "multiply.h"
#include "reductions.h"

#include "patches.h"

#include "chains.h"

const Isa ISA = {
    .name = ISA_NAME,
    .multiply = multiply,
    .multiply_transposed = multiply_transposed,
    .finish = finish_rows,
    .run_tiles = run_tiles,
    .canonicalize = canonicalize_span,
    .sum = sum_columns,
    .extremes = column_extremes,
    .add_runs = add_runs,
    .copy_runs = copy_runs,
    .dot_channels = dot_channels,
    .pool_patch = pool_patch,
    .unpool_patch = unpool_patch,
    .cell = cell,
    .cell_gradient = cell_gradient,
};
