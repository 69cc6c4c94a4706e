/* Written by `rabbet export`: the C interface of libmodel.so.
 *
 *     model_context *context;
 *     model_tensor inputs[MODEL_INPUTS] = {{pixels, sizeof pixels, 4, {1, 224, 224, 3}}}, outputs[MODEL_OUTPUTS];
 *     model_status status = model_create(0, &context);
 *     if (!status) status = model_run(context, inputs, outputs);
 *     if (status) puts(model_message(context, status));
 *     model_free(context);
 *
 * Tensors are dense and row-major. A context serves one call at a time, and different contexts are independent.
 */
#ifndef MODEL_H_INCLUDED
#define MODEL_H_INCLUDED

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* The model's own definitions */

typedef enum {
    MODEL_OK = 0,
    MODEL_BAD_ARGUMENT = 1,  /* A null pointer, a negative number of threads, or a buffer that will not do. */
    MODEL_BAD_SHAPE = 2,     /* The library has no plan for inputs of these shapes, or for the sizes they lead to. */
    MODEL_BAD_VALUE = 3,     /* An index is out of range, or a loop does not end. */
    MODEL_OUT_OF_MEMORY = 4, /* Or out of threads. */
    MODEL_BAD_PROCESSOR = 5, /* This processor lacks an instruction that the kernels use. */
    MODEL_BUSY = 6           /* Another thread is using the context. */
} model_status;

typedef struct {
    const void *data; /* NULL only if there are no elements. */
    size_t bytes;
    int64_t rank;
    int64_t shape[MODEL_MAX_RANK];
} model_tensor;

/* Room for one output. */
typedef struct {
    void *data;
    size_t bytes;
} model_buffer;

/* An input or an output, as the model declares it. */
typedef struct {
    const char *name; /* UTF-8. */
    size_t name_bytes;
    const char *dtype; /* As NumPy calls it: "float32", "uint8", "bool". */
    size_t element_bytes;
    int64_t rank;                  /* -1 for an output whose rank depends on the call. */
    const int64_t *shape;          /* -1 for an extent that depends on the call. */
    const char *const *dimensions; /* The name of each such extent, or NULL. */
    double scale;                  /* A quantised element q stands for scale * (q - zero_point). */
    int64_t zero_point;            /* Both are 0 unless the whole tensor is quantised alike. */
    const model_tensor *preset;    /* For an input that has a default, that value; otherwise NULL. */
} model_info;

/* Working memory, threads and the model's state. */
typedef struct model_context model_context;

/* Describe an input or an output. They give NULL past the last. */
const model_info *model_input(size_t index);
const model_info *model_output(size_t index);

/* Make a context that works on so many threads, the caller's included, up to MODEL_MAX_THREADS. For 0, it takes as many
 * as the model was exported for, or as the process has processors if those are fewer. On failure, *context is NULL. */
model_status model_create(int threads, model_context **context);

/* Run on MODEL_INPUTS tensors, and fill in MODEL_OUTPUTS. The outputs' elements belong to the context, and last until
 * it runs again or is freed; they may be the inputs of that run. A run that fails leaves the state as it was. */
model_status model_run(model_context *context, const model_tensor *inputs, model_tensor *outputs);

/* As model_run, with a buffer for each output. An output whose buffer's data is NULL stays in the context. */
model_status model_run_into(model_context *context, const model_tensor *inputs, model_tensor *outputs,
                            const model_buffer *buffers);

/* Put the state back to its initial values. */
model_status model_reset(model_context *context);

/* End the threads and free the memory, when no call is using them. NULL is allowed. */
void model_free(model_context *context);

/* Why a call gave this status. The context may be NULL. The text lasts until the context's next call. */
const char *model_message(const model_context *context, model_status status);

#ifdef __cplusplus
}
#endif

#endif
