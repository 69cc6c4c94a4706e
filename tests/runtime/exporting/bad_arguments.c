/* Mistakes that a caller of test_export.py's sampler could make. It exits with 0 if each gives its error. */
#undef NDEBUG
#include <assert.h>
#include <string.h>

#include "model.h"

int main(void) {
    int64_t ids[3] = {1, 2, 3};
    float limit = 2, total[96], first[96];
    const model_tensor good[] = {{ids, sizeof ids, 1, {3}}, {&limit, sizeof limit, 0, {0}}};
    model_tensor outputs[MODEL_OUTPUTS];
    model_context *context;

    assert(model_create(1, NULL) == MODEL_BAD_ARGUMENT);
    assert(model_create(-1, &context) == MODEL_BAD_ARGUMENT && !context);
    assert(model_run(NULL, good, outputs) == MODEL_BAD_ARGUMENT && model_reset(NULL) == MODEL_BAD_ARGUMENT);
    assert(!model_input(MODEL_INPUTS) && !model_output(-1) && *model_message(NULL, MODEL_BAD_SHAPE));
    model_free(NULL);

    assert(model_create(2, &context) == MODEL_OK);
    assert(model_run(context, NULL, outputs) == MODEL_BAD_ARGUMENT);
    assert(model_run(context, good, NULL) == MODEL_BAD_ARGUMENT);
    assert(model_run_into(context, good, outputs, NULL) == MODEL_BAD_ARGUMENT);
    assert(model_run(context, (model_tensor[]){{NULL, sizeof ids, 1, {3}}, good[1]}, outputs) == MODEL_BAD_ARGUMENT);
    assert(strstr(model_message(context, MODEL_BAD_ARGUMENT), "'ids' has no data"));
    const model_tensor misshapen[] = {
        {ids, sizeof ids, 1, {4}}, {ids, sizeof ids, 1, {-3}}, {ids, sizeof ids, -1, {3}}, {ids, sizeof ids, 99, {3}},
        {ids, sizeof ids, 1, {3 + (1LL << 61)}},
    };
    for (int n = 0; n < 5; n++)
        assert(model_run(context, (model_tensor[]){misshapen[n], good[1]}, outputs) == MODEL_BAD_SHAPE);

    /* A buffer that is too small, or that is given twice. Neither call may count in the state. */
    model_buffer buffers[MODEL_OUTPUTS] = {[2] = {total, sizeof total - 1}};
    assert(model_run_into(context, good, outputs, buffers) == MODEL_BAD_ARGUMENT);
    buffers[3] = buffers[2] = (model_buffer){total, sizeof total};
    assert(model_run_into(context, good, outputs, buffers) == MODEL_BAD_ARGUMENT);
    buffers[3].data = NULL;
    assert(model_run_into(context, good, outputs, buffers) == MODEL_OK && outputs[2].data == total);
    memcpy(first, total, sizeof first);
    assert(model_reset(context) == MODEL_OK && model_run(context, good, outputs) == MODEL_OK);
    assert(outputs[2].bytes == sizeof first && !memcmp(outputs[2].data, first, sizeof first));

    /* An output may be the next call's input. */
    assert(model_run(context, (model_tensor[]){good[0], outputs[3]}, outputs) == MODEL_OK);
    assert(*(const float *)outputs[3].data == 2);
    model_free(context);
    return 0;
}
