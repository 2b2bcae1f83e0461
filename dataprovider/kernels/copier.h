/* The one loop that copies. It knows nothing of Python.
 *
 * Rows lie all over a memory that is far larger than the CPU's cache, so a copy mostly waits. The
 * copier therefore lets a few pieces wait in a ring, and asks for each well before its turn.
 */

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#if defined(__SSE2__)
#include <emmintrin.h>
#endif

#if defined(__GNUC__)
#define PREFETCH(address) __builtin_prefetch((const void *)(address), 0, 3)
#else
#define PREFETCH(address) ((void)0)
#endif

enum {
    LINE = 64,           /* bytes in a line of the CPU's cache */
    RING = 32,           /* pieces that can wait */
    LONG_PIECE = 1024,   /* bytes, from which pieces are streamed */
    LARGE_OUT = 1 << 20, /* bytes, from which an output would not stay in the cache anyway */
    LANES = 4,           /* long pieces that are streamed side by side */
    BYTES_AHEAD = 1024,  /* The lines of a long piece are asked for so long before their turn. */
};

typedef struct {
    const char *source;
    char *target;
    size_t size;
} Piece;

typedef struct {
    int64_t low; /* Sources lie from this address on, and below `high`. */
    int64_t high;
    char *out;
    int64_t out_size;
    bool streams;
    size_t n_added;
    size_t n_copied;
    Piece *ring; /* The piece with the number `n` waits at `n % RING`. */
} Copier;

static inline bool lies_within(int64_t start, int64_t size, int64_t low, int64_t high)
{
    return size >= 0 && start >= low && start <= high && size <= high - start;
}

/* Ask for both ends of a piece, where it lies and where it goes. The CPU follows the rest. */
static inline void prefetch_ends(Piece piece)
{
    for (size_t offset = 0; offset < piece.size && offset < 4 * LINE; offset += LINE) {
        PREFETCH(piece.source + offset);
    }
    PREFETCH(piece.source + piece.size - 1);
    PREFETCH(piece.target);
    PREFETCH(piece.target + piece.size - 1);
}

/* With a constant size, the compiler makes one instruction of the call. */
static inline void copy_bytes(char *target, const char *source, size_t size)
{
    if (size == 4) {
        memcpy(target, source, 4);
    } else if (size == 8) {
        memcpy(target, source, 8);
    } else {
        memcpy(target, source, size);
    }
}

#if defined(__SSE2__)

/* Write a whole line past the cache. An ordinary store would first read the line from memory. */
static inline void stream_line(char *target, const char *source)
{
    for (int i = 0; i < 4; i++) {
        _mm_stream_si128((__m128i *)target + i, _mm_loadu_si128((const __m128i *)source + i));
    }
}

/* Copy the two ends of a piece that fill no whole line of its target, and return the rest. */
static inline Piece copy_ends(Piece piece)
{
    size_t head = -(uintptr_t)piece.target % LINE;
    if (head > piece.size) {
        head = piece.size;
    }
    size_t tail = (piece.size - head) % LINE;
    memcpy(piece.target, piece.source, head);
    memcpy(piece.target + piece.size - tail, piece.source + piece.size - tail, tail);
    return (Piece){piece.source + head, piece.target + head, piece.size - head - tail};
}

/* Stream the pieces from `first` on, as many as there are lanes, of which none is `stop` or later.
 * Several at a time keep more requests to the memory under way than one does.
 */
static void stream_pieces(const Piece *ring, size_t first, size_t stop)
{
    Piece lanes[LANES] = {{0}};
    const char *next_sources[LANES] = {0};
    size_t longest = 0;
    for (size_t lane = 0; lane < LANES && first + lane < stop; lane++) {
        size_t number = first + lane;
        size_t next = number + LANES < stop ? number + LANES : number;
        lanes[lane] = copy_ends(ring[number % RING]);
        next_sources[lane] = ring[next % RING].source;
        if (lanes[lane].size > longest) {
            longest = lanes[lane].size;
        }
    }
    for (size_t offset = 0; offset < longest; offset += LINE) {
        for (size_t lane = 0; lane < LANES; lane++) {
            const Piece *piece = &lanes[lane];
            if (offset >= piece->size) {
                continue;
            }
            size_t ahead = offset + BYTES_AHEAD;
            if (ahead < piece->size) {
                PREFETCH(piece->source + ahead);
            } else {
                PREFETCH((uintptr_t)next_sources[lane] + (ahead - piece->size));
            }
            stream_line(piece->target + offset, piece->source + offset);
        }
    }
}

#endif

static inline void copy_oldest(Copier *copier)
{
#if defined(__SSE2__)
    if (copier->streams) {
        stream_pieces(copier->ring, copier->n_copied, copier->n_added);
        copier->n_copied += LANES;
        return;
    }
#endif
    Piece piece = copier->ring[copier->n_copied++ % RING];
    copy_bytes(piece.target, piece.source, piece.size);
}

/* Say how many pieces will come, and their bytes. `ring` has room for `RING` pieces. */
static inline void copier_begin(Copier *copier, Piece *ring, int64_t n_pieces, uint64_t n_bytes)
{
    copier->ring = ring;
    copier->streams = n_bytes >= LARGE_OUT && n_bytes / LONG_PIECE >= (uint64_t)n_pieces;
}

/* Have a piece copied to the byte `start` of the output. Return false if it is out of bounds. */
static inline bool copier_add(Copier *copier, int64_t address, int64_t size, int64_t start)
{
    if (size == 0) {
        return true;
    }
    if (!lies_within(address, size, copier->low, copier->high)
        || !lies_within(start, size, 0, copier->out_size)) {
        return false;
    }
    Piece piece = {(const char *)(uintptr_t)address, copier->out + start, (size_t)size};
    prefetch_ends(piece);
    if (copier->n_added - copier->n_copied == RING) {
        copy_oldest(copier);
    }
    copier->ring[copier->n_added++ % RING] = piece;
    return true;
}

/* Copy the pieces that still wait. */
static inline void copier_end(Copier *copier)
{
    while (copier->n_copied < copier->n_added) {
        copy_oldest(copier);
    }
#if defined(__SSE2__)
    /* Streamed lines are not ordered with later stores, such as the one that announces them. */
    _mm_sfence();
#endif
}
