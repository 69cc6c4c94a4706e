/* Run an exported model from C, on inputs in NumPy's .npy files. It writes output_0.npy and so on, where it is run.
 *
 *     rabbet export model.tflite -o build
 *     cc examples/run_exported.c -Ibuild -Lbuild -lmodel -Wl,-rpath,'$ORIGIN' -o build/run
 *     build/run THREADS INPUT.npy ...
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "model.h"

static void quit(const char *subject, const char *problem) {
    fprintf(stderr, "%s: %s\n", subject, problem);
    exit(1);
}

/* The letter by which a .npy file tells floats, integers and bools. NumPy has no bfloat16, which goes as its bits. */
static char kind(const model_info *info) { return strcmp(info->dtype, "bfloat16") ? info->dtype[0] : 'u'; }

static model_tensor load(const char *path, const model_info *info) {
    unsigned char start[10];
    char header[1024] = "", type[32];
    FILE *file = fopen(path, "rb");
    if (!file || !fread(start, sizeof start, 1, file) || memcmp(start, "\223NUMPY\1", 7)) quit(path, "not a .npy file");
    size_t length = start[8] + 256 * start[9];
    if (length >= sizeof header || !fread(header, length, 1, file)) quit(path, "its header is damaged");
    snprintf(type, sizeof type, "%c%zu'", kind(info), info->element_bytes);
    char *extent = strchr(header, '('), *end;
    if (!extent || !strstr(header, type) || strstr(header, "True") || strchr(header, '>'))
        quit(path, "it is not a row-major array of the input's dtype");

    model_tensor x = {0};
    for (long n; (n = strtol(extent + 1, &end, 10), end != extent + 1); extent = end) {
        if (x.rank == MODEL_MAX_RANK) quit(path, "it has too many axes");
        x.shape[x.rank++] = n;
    }
    fseek(file, 0, SEEK_END);
    x.bytes = ftell(file) - sizeof start - length;
    fseek(file, sizeof start + length, SEEK_SET);
    void *data = malloc(x.bytes + 1);
    if (!data || fread(data, 1, x.bytes, file) != x.bytes) quit(path, "it cannot be read");
    fclose(file);
    x.data = data;
    return x;
}

static void save(const char *path, const model_info *info, const model_tensor *y) {
    char shape[24 * MODEL_MAX_RANK] = "", header[100 + sizeof shape];
    for (int axis = 0; axis < y->rank; axis++) sprintf(shape + strlen(shape), "%lld,", (long long)y->shape[axis]);
    int length = sprintf(header, "{'descr': '<%c%zu', 'fortran_order': False, 'shape': (%s)}\n", kind(info),
                         info->element_bytes, shape);
    FILE *file = fopen(path, "wb");
    if (!file) quit(path, "it cannot be written");
    fprintf(file, "\223NUMPY\1%c%c%c%s", 0, length % 256, length / 256, header);
    if (fwrite(y->data, 1, y->bytes, file) != y->bytes || fclose(file)) quit(path, "it cannot be written");
    printf("%s: %s[%s] in %s\n", info->name, info->dtype, shape, path);
}

int main(int count, char **words) {
    if (count != 2 + MODEL_INPUTS) quit("usage", "run THREADS INPUT.npy ..., with a file for each input");
    model_tensor inputs[MODEL_INPUTS + 1], outputs[MODEL_OUTPUTS];
    for (int n = 0; n < MODEL_INPUTS; n++) inputs[n] = load(words[2 + n], model_input(n));

    model_context *context;
    model_status status = model_create(atoi(words[1]), &context);
    if (!status) status = model_run(context, inputs, outputs);
    if (status) quit("error", model_message(context, status));

    for (int n = 0; n < MODEL_OUTPUTS; n++) {
        char path[32];
        snprintf(path, sizeof path, "output_%d.npy", n);
        save(path, model_output(n), &outputs[n]);
    }
    model_free(context);
    for (int n = 0; n < MODEL_INPUTS; n++) free((void *)inputs[n].data);
    return 0;
}
