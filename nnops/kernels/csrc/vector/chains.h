/* A fused chain on one thread: reading its inputs into tiles, and applying each link to them. */

/* Where a tile lies. */
typedef struct {
    size_t top, left, height, width;
} Place;

INLINE bool is_integer(Type type) { return type >= TYPE_uint8; }
INLINE size_t tile_bytes(Type type) { return is_integer(type) ? 8 : 4; }
INLINE bool is_stored_as_in_tiles(Type type) { return type == TYPE_float32 || type == TYPE_int64; }

INLINE size_t stored_bytes(Type type)
{
    return type == TYPE_float32 ? 4 : type == TYPE_boolean ? 1 : integer_bits(type) / 8;
}

/* May spoil up to a vector of floats after the end. */
static void repeat(void *to, const void *value, Type type, size_t count)
{
    if (is_integer(type)) {
        for (size_t i = 0; i < count; i++)
            ((integer *)to)[i] = *(const integer *)value;
        return;
    }
    const vec copies = (vec)((bits){0} + *(const mask *)value); /* a mask is a NaN */
    for (size_t i = 0; i < count; i += LANES)
        store((float *)to + i, copies);
}

INLINE void gather(void *to, const void *from, Type type, ptrdiff_t step, size_t count)
{
#define GATHER(name, kind, stored, convert)                        \
    case TYPE_##name:                                              \
        for (size_t i = 0; i < count; i++)                         \
            ((kind *)to)[i] = convert((const stored *)from)[i * step]; \
        break;
    switch (type) {
        GATHER(uint8, integer, uint8_t, )
        GATHER(int8, integer, int8_t, )
        GATHER(int16, integer, int16_t, )
        GATHER(int32, integer, int32_t, )
        GATHER(int64, integer, int64_t, )
        GATHER(float32, mask, mask, )
    default:
        for (size_t i = 0; i < count; i++)
            ((mask *)to)[i] = -(mask)(((const uint8_t *)from)[i * step] != 0);
    }
#undef GATHER
}

static void read_run(void *to, const void *from, Type type, ptrdiff_t step, size_t count)
{
    if (step == 1 && type == TYPE_float32) {
        copy_runs(from, 0, to, 0, 1, count);
    } else if (step == 1) {
        gather(to, from, type, 1, count);
    } else {
        gather(to, from, type, step, step ? count : 1);
        if (!step)
            repeat(to, to, type, count);
    }
}

static Values load_tile(const Chain *chain, const Link *link, Place place, char *slot)
{
    const Layout *layout = &chain->layout;
    const size_t input = link->operands[0], last = layout->rank - 1;
    const size_t bytes = stored_bytes(link->type), width = link->per_row ? 1 : place.width;
    const ptrdiff_t step = link->per_row ? 0 : layout->strides[input][last];
    const ptrdiff_t row_step = last ? layout->strides[input][last - 1] : 0;
    const size_t run = last ? layout->sizes[last - 1] : 1; /* rows that are evenly spaced */
    const bool is_even = last < 2 || place.top % run + place.height <= run;
    const char *start = chain->inputs[input] + (ptrdiff_t)place.left * step * (ptrdiff_t)bytes;
    const char *row = start + row_offset(layout, input, place.top) * (ptrdiff_t)bytes;
    if (!width)
        return (Values){slot, false};
    if ((!step || width == 1) && (place.height == 1 || (is_even && !row_step))) {
        read_run(slot, row, link->type, 0, UNIFORM);
        return (Values){slot, true};
    }
    const ptrdiff_t flat_step = width == 1 ? row_step : step;
    if (place.height == 1 || (is_even && (width == 1 || row_step == step * (ptrdiff_t)width))) {
        if (flat_step == 1 && is_stored_as_in_tiles(link->type))
            return (Values){row, false};
        read_run(slot, row, link->type, flat_step, place.height * width);
        return (Values){slot, false};
    }
    for (size_t i = 0; i < place.height; i++, row += row_step * (ptrdiff_t)bytes) {
        if (!is_even && (place.top + i) % run == 0)
            row = start + row_offset(layout, input, place.top + i) * (ptrdiff_t)bytes;
        read_run(slot + i * width * tile_bytes(link->type), row, link->type, step, width);
    }
    return (Values){slot, false};
}

static void store_tile(void *to, const void *from, Type type, size_t count)
{
#define NARROW(name, stored, kind, bits)                        \
    case TYPE_##name:                                           \
        for (size_t i = 0; i < count; i++)                      \
            ((stored *)to)[i] = ((const kind *)from)[i] & bits; \
        break;
    switch (type) {
        NARROW(uint8, uint8_t, integer, 0xff)
        NARROW(int8, uint8_t, integer, 0xff)
        NARROW(int16, uint16_t, integer, 0xffff)
        NARROW(int32, uint32_t, integer, 0xffffffff)
    case TYPE_float32:
    case TYPE_int64: memcpy(to, from, count * tile_bytes(type)); break;
    default:
        for (size_t i = 0; i < count; i++)
            ((uint8_t *)to)[i] = ((const mask *)from)[i] & 1;
    }
#undef NARROW
}

/* The links that are not lane by lane. `x` is not uniform. */
static void along_rows(const Link *link, const char *x, char *y, Place place)
{
    const size_t width = place.width, bytes = tile_bytes(link->type);
    for (size_t i = 0; i < place.height; i++) {
        const float *row = (const float *)x + i * width;
        if (link->operation == DO_expand)
            repeat(y + i * width * bytes, x + i * bytes, link->type, width);
        else if (link->operation == DO_sum)
            ((float *)y)[i] = (float)sum_contiguous(row, width);
        else if (link->operation == DO_blocked_sum)
            ((float *)y)[i] = (float)sum_blocks(row, width);
        else
            softmax_row(row, (float *)y + i * width, width, link->operation == DO_log_softmax);
    }
}

#define ON_VECTORS(name) \
    case DO_##name: map_vectors(DO_##name, x, (float *)y, count); break;

/* The memory that the next tile will read and write. While a long chain works in the first-level
 * cache the processor sees nothing to fetch ahead, so each link asks for a share of it. */
typedef struct {
    const char *starts[2 * MAX_OPERANDS];
    size_t count, done, bytes, share;
} Ahead;

INLINE void fetch_ahead(Ahead *ahead)
{
    const size_t end = MIN(ahead->done + ahead->share, ahead->bytes);
    for (size_t i = 0; i < ahead->count; i++)
        for (size_t at = ahead->done; at < end; at += 64)
            __builtin_prefetch(ahead->starts[i] + at, 0, 2);
    ahead->done = end;
}

/* Returns false for a division of integers by zero. */
static bool run_tiles(const Tiles *tiles, size_t first, size_t last, char *scratch)
{
    const Chain *chain = tiles->chain;
    char *spare = scratch + chain->slots * tiles->slot_bytes;
    Values values[MAX_LINKS];
    Ahead ahead;
    ahead.count = 0;
    ahead.bytes = MIN(tiles->height * tiles->width, TILE) * sizeof(float);
    ahead.share = round_up(ceil_div(ahead.bytes, MAX(1, chain->length - chain->layout.operands)), 64);
    for (size_t tile = first, tally = 0; tile < last; tile++) {
        Place place = {.top = tile / tiles->across * tiles->height,
                       .left = tile % tiles->across * tiles->width};
        place.height = MIN(tiles->height, tiles->rows - place.top);
        place.width = MIN(tiles->width, tiles->columns - place.left);
        if (interrupted_after(&tally, place.width))
            break;
        for (size_t at = 0; at < chain->length; at++) {
            const Link *link = chain->links + at;
            char *y = scratch + link->slot * tiles->slot_bytes;
            if (link->operation == DO_load) { /* whose slot no other link uses */
                if (tile == first || !tiles->is_constant[link->operands[0]])
                    values[at] = load_tile(chain, link, place, y);
                continue;
            }
            fetch_ahead(&ahead);
            size_t count = link->per_row ? place.height : place.height * place.width;
            if (link->output >= 0)
                y = chain->outputs[link->output] +
                    (link->per_row ? place.top : place.top * tiles->columns + place.left) *
                        stored_bytes(link->type);
            Values x[3];
            for (int i = 0; i < 3; i++)
                x[i] = values[link->operands[link->operands[i] < 0 ? 0 : i]];
            values[at] = (Values){y, false};
            if (link->operation == DO_expand && (x[0].is_uniform || place.height == 1)) {
                repeat(y, x[0].at, link->type, UNIFORM);
                values[at].is_uniform = true;
                continue;
            }
            if (link->operation < DO_add || link->operation >= DO_sqrt)
                for (int i = 0; i < 3 && link->operands[i] >= 0; i++)
                    if (x[i].is_uniform) {
                        const Link *source = chain->links + link->operands[i];
                        char *spread = spare + i * tiles->slot_bytes;
                        repeat(spread, x[i].at, source->type,
                               source->per_row ? place.height : place.height * place.width);
                        x[i].at = spread;
                    }
            switch (link->operation) {
            case DO_store: store_tile(y, x[0].at, link->type, count); break;
            case DO_expand ... DO_log_softmax: along_rows(link, x[0].at, y, place); break;
                ON_VECTORS(add) ON_VECTORS(subtract) ON_VECTORS(multiply) ON_VECTORS(divide)
                ON_VECTORS(maximum) ON_VECTORS(minimum) ON_VECTORS(negative) ON_VECTORS(abs)
                ON_VECTORS(sign) ON_VECTORS(relu) ON_VECTORS(exp) ON_VECTORS(tanh)
                ON_VECTORS(sigmoid) ON_VECTORS(less) ON_VECTORS(less_equal) ON_VECTORS(equal)
                ON_VECTORS(and) ON_VECTORS(or) ON_VECTORS(not) ON_VECTORS(where)
                ON_VECTORS(bool_equal) ON_VECTORS(float_to_bool) ON_VECTORS(bool_to_float)
                ON_VECTORS(canonical)
            default:
                if (!map_scalars(link->operation, link->type, x, y, count))
                    return false;
            }
        }
        ahead.count = ahead.done = 0;
        for (size_t at = 0; at < chain->length && tile + 2 < last; at++) {
            const Link *link = chain->links + at;
            const bool is_input = link->operation == DO_load && !tiles->is_constant[link->operands[0]] &&
                                  values[at].at != scratch + link->slot * tiles->slot_bytes;
            if (link->type == TYPE_float32 && !link->per_row && (is_input || link->output >= 0))
                ahead.starts[ahead.count++] = (const char *)values[at].at + 2 * ahead.bytes;
        }
    }
    return true;
}

#undef ON_VECTORS
