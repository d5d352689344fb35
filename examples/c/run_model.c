/* Runs a model with its kernel library in ONNX Runtime, with no Python.
 *
 *     run_model MODEL.onnx LIBRARY SIZE
 *
 * The inputs must be float32. Each free dimension is SIZE, and element i is (i % 7) / 7.
 * Prints the name, the number of elements and the sum of each float32 output.
 */
#include <stdio.h>
#include <stdlib.h>

#include <onnxruntime_c_api.h>

static const OrtApi *ort;

static void check(OrtStatus *status) {
    if (status) {
        fprintf(stderr, "run_model: %s\n", ort->GetErrorMessage(status));
        exit(1);
    }
}

/* The elements of a float32 tensor, or NULL for any other value. */
static float *floats_of(OrtValue *value, size_t *count) {
    int is_tensor;
    check(ort->IsTensor(value, &is_tensor));
    if (!is_tensor) return NULL;
    OrtTensorTypeAndShapeInfo *info;
    ONNXTensorElementDataType type;
    check(ort->GetTensorTypeAndShape(value, &info));
    check(ort->GetTensorElementType(info, &type));
    check(ort->GetTensorShapeElementCount(info, count));
    ort->ReleaseTensorTypeAndShapeInfo(info);
    void *data = NULL;
    if (type == ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT) check(ort->GetTensorMutableData(value, &data));
    return data;
}

static OrtValue *make_input(OrtSession *session, size_t index, int64_t size, OrtAllocator *allocator) {
    OrtTypeInfo *type;
    const OrtTensorTypeAndShapeInfo *tensor;
    size_t rank = 0, count;
    check(ort->SessionGetInputTypeInfo(session, index, &type));
    check(ort->CastTypeInfoToTensorInfo(type, &tensor));
    if (tensor) check(ort->GetDimensionsCount(tensor, &rank));
    int64_t shape[rank + 1];
    if (tensor) check(ort->GetDimensions(tensor, shape, rank));
    ort->ReleaseTypeInfo(type);
    for (size_t axis = 0; axis < rank; axis++)
        if (shape[axis] < 0) shape[axis] = size;

    OrtValue *value;
    check(ort->CreateTensorAsOrtValue(allocator, shape, rank, ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT, &value));
    float *data = floats_of(value, &count);
    for (size_t i = 0; i < count; i++) data[i] = (float)(i % 7) / 7;
    return value;
}

int main(int argc, char **argv) {
    if (argc != 4) {
        fprintf(stderr, "usage: run_model MODEL.onnx LIBRARY SIZE\n");
        return 2;
    }
    ort = OrtGetApiBase()->GetApi(ORT_API_VERSION);
    if (!ort) return 1; /* the header is newer than the runtime, which has said so */

    OrtEnv *env;
    OrtSessionOptions *options;
    OrtSession *session;
    OrtAllocator *allocator;
    check(ort->CreateEnv(ORT_LOGGING_LEVEL_ERROR, "run_model", &env));
    check(ort->CreateSessionOptions(&options));
    check(ort->RegisterCustomOpsLibrary_V2(options, argv[2])); /* the one line that a compiled model adds */
    check(ort->CreateSession(env, argv[1], options, &session));
    check(ort->GetAllocatorWithDefaultOptions(&allocator));

    size_t inputs, outputs;
    check(ort->SessionGetInputCount(session, &inputs));
    check(ort->SessionGetOutputCount(session, &outputs));
    char *names[inputs + outputs];
    OrtValue *values[inputs + outputs];
    for (size_t i = 0; i < inputs; i++) {
        check(ort->SessionGetInputName(session, i, allocator, &names[i]));
        values[i] = make_input(session, i, atoll(argv[3]), allocator);
    }
    for (size_t i = 0; i < outputs; i++) {
        check(ort->SessionGetOutputName(session, i, allocator, &names[inputs + i]));
        values[inputs + i] = NULL;
    }

    check(ort->Run(session, NULL, (const char *const *)names, (const OrtValue *const *)values, inputs,
                   (const char *const *)names + inputs, outputs, values + inputs));

    for (size_t i = inputs; i < inputs + outputs; i++) {
        size_t count;
        float *data = floats_of(values[i], &count);
        if (!data) continue;
        double sum = 0;
        for (size_t k = 0; k < count; k++) sum += data[k];
        printf("%s %zu %.9g\n", names[i], count, sum);
    }

    for (size_t i = 0; i < inputs + outputs; i++) {
        ort->ReleaseValue(values[i]);
        check(ort->AllocatorFree(allocator, names[i]));
    }
    ort->ReleaseSession(session);
    ort->ReleaseSessionOptions(options);
    ort->ReleaseEnv(env);
    return 0;
}
