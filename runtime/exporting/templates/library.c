/* The entry points of an exported library. They check the arguments, find memory, and hand a plan's jobs to the driver
 * that runs them in process too. This file is compiled for the least processor of its kind, so it can refuse one.
 */
#define _GNU_SOURCE
#include <inttypes.h>
#include <pthread.h>
#include <sched.h>
#include <semaphore.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "tables.h"

/* The driver. The layout of `pool` comes as macros from the compiler's command line. */
void run(int64_t *pool, int64_t *job, int64_t *registers);
void serve(int64_t *pool, int64_t thread);

typedef struct {
    char *data;
    size_t bytes;
} block;

/* A context's own copy of a plan's registers and jobs, which a run writes in. */
typedef struct {
    int64_t *registers, *start, *steps;
} frame;

typedef struct {
    pthread_t thread;
    int64_t *pool, number;
} worker;

struct model_context {
    block arena, inputs[MODEL_INPUTS + 1], outputs[MODEL_OUTPUTS], state[STATE_COUNT + 1], next[STATE_COUNT + 1];
    frame frames[PLAN_COUNT];
    block pool;
    worker workers[MODEL_MAX_THREADS];
    int worker_count, is_busy;
    pid_t owner;
    model_status status;
    char message[1024];
};

__attribute__((format(printf, 3, 4)))
static model_status fail(model_context *context, model_status status, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(context->message, sizeof context->message, format, arguments);
    va_end(arguments);
    return context->status = status;
}

/* The processor */

#ifdef __x86_64__
#include <cpuid.h>
#include <sys/syscall.h>

static int has(const feature *x) {
    enum { OSXSAVE = 1 << 27, TILE_DATA = 18, REQUEST_PERMISSION = 0x1023 };
    unsigned r[4], saved = 0;
    if (__get_cpuid(1, r, r + 1, r + 2, r + 3) && r[2] & OSXSAVE) __asm__("xgetbv" : "=a"(saved) : "c"(0) : "edx");
    if ((saved & x->saved) != x->saved) return 0;
    if (!__get_cpuid_count(x->leaf, x->subleaf, r, r + 1, r + 2, r + 3) || !(r[x->word] >> x->bit & 1)) return 0;
    return !(x->saved >> TILE_DATA & 1) || !syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA);
}
#else
#include <sys/auxv.h>

static int has(const feature *x) { return getauxval(x->leaf) >> x->bit & 1; }
#endif

static const feature *missing_feature(void) {
    EACH(x, exported.features) if (!has(x)) return x;
    return NULL;
}

/* Memory. Blocks are mapped, so they start as zeros, and what no kernel touches takes no room. Even an
 * empty one has an address. */

static void release(block *x) {
    if (x->data) munmap(x->data, x->bytes + 1);
    *x = (block){NULL, 0};
}

/* Make a block hold so many bytes. If it has to grow, it loses its contents, and takes `growth` halves of its size. */
static int reserve(block *x, size_t bytes, size_t growth) {
    /* Much of a small model's arena is scratch for threads that it may not have, which huge pages would make resident. */
    enum { MOST_SPARE = 1 << 30, HUGE_PAGES_FROM = 32 << 20 };
    if (x->data && bytes <= x->bytes) return 1;
    size_t ample = x->bytes / 2 * growth;
    if (ample > bytes) bytes = ample - bytes < MOST_SPARE ? ample : bytes + MOST_SPARE;
    void *data = mmap(NULL, bytes + 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (data == MAP_FAILED) return 0;
    if (bytes >= HUGE_PAGES_FROM) madvise(data, bytes, MADV_HUGEPAGE);
    release(x);
    *x = (block){data, bytes};
    return 1;
}

static model_status no_memory(model_context *context, size_t bytes) {
    return fail(context, MODEL_OUT_OF_MEMORY, "out of memory: these inputs need a block of %zu bytes", bytes);
}

static int overlaps(const void *x, size_t x_bytes, const void *y, size_t y_bytes) {
    return x && y && (uintptr_t)x < (uintptr_t)y + y_bytes && (uintptr_t)y < (uintptr_t)x + x_bytes;
}

static char *address(const port *x, const int64_t *registers) {
    return (char *)(registers[x->base] + registers[x->offset]);
}

/* Arguments */

static model_status check_input(model_context *context, const model_info *info, const model_tensor *x) {
    if (x->rank != info->rank)
        return fail(context, MODEL_BAD_SHAPE, "input '%s' has rank %" PRId64 ", and the model takes rank %" PRId64,
                    info->name, x->rank, info->rank);
    size_t bytes = info->element_bytes;
    for (int axis = 0; axis < x->rank; axis++) {
        int64_t got = x->shape[axis], want = info->shape[axis];
        if (want >= 0 && got != want)
            return fail(context, MODEL_BAD_SHAPE, "input '%s' has extent %" PRId64 " on axis %d, and the model takes %"
                        PRId64, info->name, got, axis, want);
        if (got < 0 || __builtin_mul_overflow(bytes, got, &bytes))
            return fail(context, MODEL_BAD_SHAPE, "input '%s' cannot have extent %" PRId64 " on axis %d", info->name,
                        got, axis);
    }
    if (x->bytes != bytes)
        return fail(context, MODEL_BAD_SHAPE, "input '%s' has %zu bytes, and its shape needs %zu of %s", info->name,
                    x->bytes, bytes, info->dtype);
    return x->data || !bytes ? MODEL_OK : fail(context, MODEL_BAD_ARGUMENT, "input '%s' has no data", info->name);
}

/* Kernels read an input where it lies, unless it is misaligned or the run could write over it. */
static model_status take_input(model_context *context, size_t index, model_tensor *x, const model_buffer *buffers) {
    const model_info *info = &exported.inputs.items[index];
    model_status status = check_input(context, info, x);
    if (status) return status;
    int copies = (uintptr_t)x->data % info->element_bytes;
    copies |= overlaps(x->data, x->bytes, context->arena.data, context->arena.bytes);
    for (size_t n = 0; n < MODEL_OUTPUTS; n++) {
        copies |= overlaps(x->data, x->bytes, context->outputs[n].data, context->outputs[n].bytes);
        copies |= overlaps(x->data, x->bytes, buffers[n].data, buffers[n].bytes);
    }
    if (!copies) return MODEL_OK;
    if (!reserve(&context->inputs[index], x->bytes, 3)) return no_memory(context, x->bytes);
    x->data = memcpy(context->inputs[index].data, x->data, x->bytes);
    return MODEL_OK;
}

static model_status check_buffers(model_context *context, const model_buffer *buffers) {
    for (size_t n = 0; n < MODEL_OUTPUTS; n++) {
        const model_buffer *x = &buffers[n];
        int is_shared = overlaps(x->data, x->bytes, context->arena.data, context->arena.bytes);
        for (size_t m = 0; x->data && m < MODEL_OUTPUTS; m++) {
            is_shared |= m != n && overlaps(x->data, x->bytes, buffers[m].data, buffers[m].bytes);
            is_shared |= overlaps(x->data, x->bytes, context->outputs[m].data, context->outputs[m].bytes);
        }
        if (is_shared)
            return fail(context, MODEL_BAD_ARGUMENT, "the buffer for output '%s' overlaps another, or the context",
                        exported.outputs.items[n].name);
    }
    return MODEL_OK;
}

/* One plan */

static int make_frame(frame *own, const plan *p) {
    int64_t *all = malloc((p->registers.count + p->start.count + p->steps.count) * sizeof *all);
    if (!all) return 0;
    own->registers = all;
    own->start = mempcpy(own->registers, p->registers.items, p->registers.count * sizeof *all);
    own->steps = mempcpy(own->start, p->start.items, p->start.count * sizeof *all);
    memcpy(own->steps, p->steps.items, p->steps.count * sizeof *all);
    return 1;
}

/* Once the inputs' sizes are known, tell the plan where its inputs and its state are, and where its results go. */
static model_status place(model_context *context, const plan *p, int64_t *registers, const model_tensor *inputs,
                          const model_buffer *buffers) {
    EACH(x, p->inputs) registers[x->base] = (int64_t)inputs[x->index].data;
    EACH(x, p->reads) registers[x->base] = (int64_t)context->state[x->index].data;
    EACH(x, p->updates) {
        if (!reserve(&context->next[x->index], registers[x->bytes], 0)) return no_memory(context, registers[x->bytes]);
        registers[x->base] = (int64_t)context->next[x->index].data;
    }
    EACH(x, p->outputs) {
        if (!x->is_placed) continue;
        const model_buffer *given = &buffers[x->index];
        size_t bytes = registers[x->bytes], alignment = exported.outputs.items[x->index].element_bytes;
        int fits = given->data && given->bytes >= bytes && (uintptr_t)given->data % alignment == 0;
        if (!fits && !reserve(&context->outputs[x->index], bytes, 3)) return no_memory(context, bytes);
        registers[x->base] = (int64_t)(fits ? given->data : context->outputs[x->index].data);
    }
    return MODEL_OK;
}

/* Run a plan to its end. Gives MODEL_BAD_SHAPE, and in `misfit` what it needs, if it is not the one for this call. */
static model_status attempt(model_context *context, const plan *p, const frame *own, const model_tensor *inputs,
                            const model_buffer *buffers, const char **misfit) {
    int64_t *registers = own->registers;
    EACH(x, p->extents) {
        int64_t size = inputs[x->input].shape[x->axis];
        if (size < x->low || size > x->high) return *misfit = x->text, MODEL_BAD_SHAPE;
        registers[x->size] = size;
    }
    for (;;) {
        registers[p->arena] = (int64_t)context->arena.data;
        registers[p->room] = context->arena.bytes;
        registers[p->halted] = 0;
        run(NULL, own->start, registers);
        if (!registers[p->halted]) {
            model_status status = place(context, p, registers, inputs, buffers);
            if (status) return status;
            run((int64_t *)context->pool.data, own->steps, registers);
            if (!registers[p->halted]) return MODEL_OK;
        }
        const bind *halt = &p->binds.items[registers[p->halted] - 1];
        EACH(x, halt->guards) if (registers[x->violated]) return *misfit = x->text, MODEL_BAD_SHAPE;
        /* Outgrowing the arena in the middle of a run costs that run, so it then grows by much. */
        size_t need = registers[halt->need];
        if (!reserve(&context->arena, need, halt == p->binds.items ? 3 : 8)) return no_memory(context, need);
    }
}

static model_status check_results(model_context *context, const plan *p, const int64_t *registers,
                                  const model_buffer *buffers) {
    EACH(x, p->checks) if (*address(&x->flag, registers)) return fail(context, MODEL_BAD_VALUE, "%s", x->text);
    EACH(x, p->outputs) {
        const model_buffer *given = &buffers[x->index];
        if (given->data && given->bytes < (size_t)registers[x->bytes])
            return fail(context, MODEL_BAD_ARGUMENT, "output '%s' has %" PRId64 " bytes, and its buffer has %zu",
                        exported.outputs.items[x->index].name, registers[x->bytes], given->bytes);
    }
    return MODEL_OK;
}

static void put_back(model_context *context, const undo *x, const int64_t *registers) {
    size_t before = registers[x->rows.shape.items[0]], count = registers[x->rows.shape.items[1]];
    const int64_t *places = (const int64_t *)address(&x->places, registers);
    if (!before || !count) return;
    size_t row = registers[x->rows.bytes] / (before * count), part = exported.state.items[x->rows.index].bytes / before;
    char *state = context->state[x->rows.index].data, *saved = address(&x->rows, registers);
    for (size_t n = 0; n < before * count; n++)
        memcpy(state + n / count * part + places[n % count] * row, saved + n * row, row);
}

/* After a run: give the outputs and commit the state, or else leave the state as it was. */
static model_status finish(model_context *context, const plan *p, const int64_t *registers, model_tensor *outputs,
                           const model_buffer *buffers) {
    model_status status = check_results(context, p, registers, buffers);
    if (status) {
        EACH(x, p->undos) put_back(context, x, registers);
        return status;
    }
    EACH(x, p->outputs) {
        model_tensor *y = &outputs[x->index];
        *y = (model_tensor){address(x, registers), registers[x->bytes], x->shape.count, {0}};
        for (size_t axis = 0; axis < x->shape.count; axis++) y->shape[axis] = registers[x->shape.items[axis]];
        void *given = buffers[x->index].data;
        if (given && given != y->data) y->data = memcpy(given, y->data, y->bytes);
    }
    EACH(x, p->updates) {
        block old = context->state[x->index];
        context->state[x->index] = context->next[x->index];
        context->next[x->index] = old;
    }
    return MODEL_OK;
}

static model_status call(model_context *context, const model_tensor *given, model_tensor *outputs,
                         const model_buffer *buffers) {
    if ((MODEL_INPUTS && !given) || !outputs || !buffers)
        return fail(context, MODEL_BAD_ARGUMENT, "the array of inputs, outputs or buffers is NULL");
    model_tensor inputs[MODEL_INPUTS + 1];
    model_status status = check_buffers(context, buffers);
    for (size_t n = 0; !status && n < exported.inputs.count; n++) {
        inputs[n] = given[n];
        status = take_input(context, n, &inputs[n], buffers);
    }
    if (status) return status;
    const char *misfits[PLAN_COUNT];
    for (size_t n = 0; n < PLAN_COUNT; n++) {
        const plan *p = &exported.plans.items[n];
        frame *own = &context->frames[n];
        if (!own->registers && !make_frame(own, p)) return no_memory(context, p->steps.count * sizeof(int64_t));
        status = attempt(context, p, own, inputs, buffers, &misfits[n]);
        if (status != MODEL_BAD_SHAPE) return status ? status : finish(context, p, own->registers, outputs, buffers);
    }
    return fail(context, MODEL_BAD_SHAPE, "the library has no plan for these inputs; its first needs %s. If the model "
                "takes them, export it with them as an example", misfits[0]);
}

/* Contexts */

static void *work(void *argument) {
    const worker *self = argument;
    serve(self->pool, self->number);
    return NULL;
}

static int start_workers(model_context *context, int threads) {
    cpu_set_t allowed;
    int processors = sched_getaffinity(0, sizeof allowed, &allowed) ? exported.threads : CPU_COUNT(&allowed);
    if (!threads) threads = processors < exported.threads ? processors : exported.threads;
    if (threads > MODEL_MAX_THREADS) threads = MODEL_MAX_THREADS;
    if (threads == 1 || !exported.may_share) return 1;
    if (!reserve(&context->pool, POOL_WORDS * sizeof(int64_t), 0)) return 0;
    int64_t *pool = (int64_t *)context->pool.data;
    pool[POOL_THREADS] = threads;
    sem_init((sem_t *)&pool[POOL_SEMAPHORE], 0, 0);
    for (; context->worker_count < threads - 1; context->worker_count++) {
        worker *x = &context->workers[context->worker_count];
        *x = (worker){.pool = pool, .number = context->worker_count + 1};
        if (pthread_create(&x->thread, NULL, work, x)) return 0;
    }
    return 1;
}

static void stop_workers(model_context *context) {
    int64_t *pool = (int64_t *)context->pool.data;
    /* After a fork, the workers are the parent's. */
    if (!pool || context->owner != getpid()) return;
    __atomic_store_n(&pool[POOL_STOP], 1, __ATOMIC_SEQ_CST);
    for (int n = 0; n < context->worker_count; n++) sem_post((sem_t *)&pool[POOL_SEMAPHORE]);
    for (int n = 0; n < context->worker_count; n++) pthread_join(context->workers[n].thread, NULL);
}

static model_status enter(model_context *context) {
    if (!context) return MODEL_BAD_ARGUMENT;
    return __atomic_exchange_n(&context->is_busy, 1, __ATOMIC_ACQUIRE) ? MODEL_BUSY : MODEL_OK;
}

static model_status leave(model_context *context, model_status status) {
    __atomic_store_n(&context->is_busy, 0, __ATOMIC_RELEASE);
    return status;
}

const model_info *model_input(size_t index) {
    return index < exported.inputs.count ? &exported.inputs.items[index] : NULL;
}

const model_info *model_output(size_t index) {
    return index < exported.outputs.count ? &exported.outputs.items[index] : NULL;
}

model_status model_create(int threads, model_context **result) {
    if (result) *result = NULL;
    if (!result || threads < 0) return MODEL_BAD_ARGUMENT;
    if (missing_feature()) return MODEL_BAD_PROCESSOR;
    model_context *context = calloc(1, sizeof *context);
    if (!context) return MODEL_OUT_OF_MEMORY;
    context->owner = getpid();
    int is_ready = reserve(&context->arena, 0, 0);
    for (size_t n = 0; is_ready && n < exported.state.count; n++) {
        const variable *x = &exported.state.items[n];
        is_ready = reserve(&context->state[n], x->bytes, 0);
        if (is_ready && x->initial) memcpy(context->state[n].data, x->initial, x->bytes);
    }
    if (!is_ready || !start_workers(context, threads)) {
        model_free(context);
        return MODEL_OUT_OF_MEMORY;
    }
    *result = context;
    return MODEL_OK;
}

model_status model_run_into(model_context *context, const model_tensor *inputs, model_tensor *outputs,
                            const model_buffer *buffers) {
    model_status status = enter(context);
    return status ? status : leave(context, call(context, inputs, outputs, buffers));
}

model_status model_run(model_context *context, const model_tensor *inputs, model_tensor *outputs) {
    static const model_buffer none[MODEL_OUTPUTS];
    return model_run_into(context, inputs, outputs, none);
}

model_status model_reset(model_context *context) {
    model_status status = enter(context);
    if (status) return status;
    for (size_t n = 0; n < exported.state.count; n++) {
        const variable *x = &exported.state.items[n];
        x->initial ? memcpy(context->state[n].data, x->initial, x->bytes) : memset(context->state[n].data, 0, x->bytes);
    }
    return leave(context, MODEL_OK);
}

void model_free(model_context *context) {
    if (!context) return;
    stop_workers(context);
    for (size_t n = 0; n < exported.inputs.count; n++) release(&context->inputs[n]);
    for (size_t n = 0; n < exported.outputs.count; n++) release(&context->outputs[n]);
    for (size_t n = 0; n < exported.state.count; n++) release(&context->state[n]), release(&context->next[n]);
    for (size_t n = 0; n < PLAN_COUNT; n++) free(context->frames[n].registers);
    release(&context->arena);
    release(&context->pool);
    free(context);
}

const char *model_message(const model_context *context, model_status status) {
    if (context && status && status != MODEL_BUSY && status == context->status) return context->message;
    const feature *missing = status == MODEL_BAD_PROCESSOR ? missing_feature() : NULL;
    switch (status) {
    case MODEL_OK: return "no error";
    case MODEL_BAD_ARGUMENT: return "a pointer is NULL, or the number of threads is negative";
    case MODEL_BAD_SHAPE: return "the library has no plan for these inputs";
    case MODEL_BAD_VALUE: return "an index is out of range, or a loop does not end";
    case MODEL_OUT_OF_MEMORY: return "out of memory, or of threads";
    case MODEL_BAD_PROCESSOR: return missing ? missing->message : "this processor lacks an instruction";
    case MODEL_BUSY: return "another thread is using this context; give each thread its own";
    }
    return "no such status";
}
