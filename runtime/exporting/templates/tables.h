/* The form in which an export's plans are compiled into its library. `tables.py` writes their contents.
 *
 * A `reg` is the number of one of a plan's registers, in which the driver works out sizes and addresses.
 */
#include "model.h"

typedef int32_t reg;

/* Each list of a plan or of the model. */
#define LIST(type) struct { size_t count; const type *items; }
#define EACH(x, list) for (__auto_type x = (list).items; x != (list).items + (list).count; x++)

typedef LIST(int64_t) words;

/* Where a tensor enters or leaves a plan. It lies at the sum of two registers. */
typedef struct {
    size_t index;  /* Of the input, the output or the state variable. */
    int is_placed; /* Whether the caller of the plan sets `base`. If not, the tensor is in the arena. */
    reg base, offset, bytes;
    LIST(reg) shape;
} port;

typedef struct {
    reg violated;
    const char *text;
} guard;

/* An extent of an input: the register that takes it, and the sizes that the plan is for. */
typedef struct {
    size_t input, axis;
    reg size;
    int64_t low, high;
    const char *text;
} extent;

/* A step at which a run may halt, because a guard fails or the arena is too small. */
typedef struct {
    reg need;
    LIST(guard) guards;
} bind;

typedef struct {
    port flag;
    const char *text;
} check;

/* What a run overwrote in a state variable: `rows` is [before, count, after], and `places` is [count]. */
typedef struct {
    port rows, places;
} undo;

typedef struct {
    words registers, start, steps; /* The registers' first values; the job for the inputs' sizes; and the rest. */
    reg arena, room, halted;
    LIST(extent) extents;
    LIST(bind) binds;
    LIST(port) inputs, outputs, reads, updates; /* The last two are the state before and after a run. */
    LIST(check) checks;
    LIST(undo) undos; /* For the state variables that are updated in place, which are not among `updates`. */
} plan;

typedef struct {
    size_t bytes;
    const void *initial; /* NULL for zeros. */
} variable;

/* A bit that tells of an instruction set. On AArch64, `leaf` is an entry of the auxiliary vector. On x86 it is one of
 * cpuid's, with `word` from 0 for EAX to 3 for EDX; and `saved` has the registers that the system must keep. */
typedef struct {
    const char *message;
    unsigned leaf, subleaf, word, bit, saved;
} feature;

typedef struct {
    LIST(model_info) inputs, outputs;
    LIST(variable) state;
    LIST(plan) plans;
    LIST(feature) features;
    int threads;   /* How many its work was divided for. */
    int may_share; /* Whether any kernel has work for more than one. */
} tables;

extern const tables exported;
