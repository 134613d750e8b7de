// A scatter's updates are an expression of shape (outer, count, inner), and its result has shape (outer, size, inner).
// Update number `id`, in C order, goes to the place along the middle axis that one of `count` indices names.

#define SHAPES long updates, long columns, long count, long size, long inner

INLINE value_t update_at(PARAMETERS, count_t id, count_t columns) {
    const count_t row = RANK == 1 ? 0 : id / columns;
    value_t value;
    evaluate(ARGUMENTS, row, id - row * columns, 1, false, &value);
    return value;
}

typedef struct { long slab, step, column; } coordinates;

INLINE coordinates coordinates_of(count_t id, count_t count, count_t inner) {
    const count_t row = HAS_INNER ? id / inner : id;
    coordinates at;
    at.column = HAS_INNER ? id - row * inner : 0;
    at.slab = HAS_OUTER ? row / count : 0;
    at.step = row - at.slab * count;
    return at;
}

INLINE long position_of(coordinates at, long step, long steps, long inner) {
    return HAS_INNER ? (at.slab * steps + step) * inner + at.column : at.slab * steps + step;
}
