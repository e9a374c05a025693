/* Wrap the sessions and tensors of ONNX Runtime's C API. */
#include <stdlib.h>
#include <string.h>

#include "internal.h"

static OrtAllocator *get_allocator(Context *context) {
    OrtAllocator *allocator = NULL;
    pp_check_status(context, context->api->GetAllocatorWithDefaultOptions(&allocator));
    return allocator;
}

/* Release a string that ONNX Runtime allocated, and return a copy for the caller to free. */
static char *take_ort_string(Context *context, char *ort_string) {
    if (!ort_string) return NULL;
    char *copy = pp_allocate_zeroed(context, strlen(ort_string));
    if (copy) strcpy(copy, ort_string);
    pp_check_status(context, context->api->AllocatorFree(get_allocator(context), ort_string));
    return copy;
}

static void read_tensor_names(Context *context, Graph *graph) {
    size_t input_count = 0, output_count = 0;
    CALL_ORT(context, SessionGetInputCount, graph->session, &input_count);
    CALL_ORT(context, SessionGetOutputCount, graph->session, &output_count);
    if (input_count >= MAX_GRAPH_TENSORS || output_count >= MAX_GRAPH_TENSORS) {
        pp_set_error(context, "a graph has %zu inputs and %zu outputs: both must be < %d",
                     input_count, output_count, MAX_GRAPH_TENSORS);
    }
    for (size_t i = 0; pp_is_ok(context) && i < input_count; i++) {
        char *name = NULL;
        CALL_ORT(context, SessionGetInputName, graph->session, i, get_allocator(context), &name);
        graph->inputs.names[graph->inputs.count++] = take_ort_string(context, name);
    }
    for (size_t i = 0; pp_is_ok(context) && i < output_count; i++) {
        char *name = NULL;
        CALL_ORT(context, SessionGetOutputName, graph->session, i, get_allocator(context), &name);
        graph->outputs.names[graph->outputs.count++] = take_ort_string(context, name);
    }
}

void pp_load_graph(Context *context, OrtEnv *env, PhonepruneBytes file, int thread_count,
                   Graph *graph) {
    OrtSessionOptions *options = NULL;
    CALL_ORT(context, CreateSessionOptions, &options);
    CALL_ORT(context, SetIntraOpNumThreads, options, thread_count);
    CALL_ORT(context, DisableMemPattern, options); /* it would cache a plan for each input shape */
    CALL_ORT(context, AddSessionConfigEntry, options, "session.force_spinning_stop", "1");
    CALL_ORT(context, CreateSessionFromArray, env, file.data, file.size, options, &graph->session);
    context->api->ReleaseSessionOptions(options);
    read_tensor_names(context, graph);
}

void pp_release_graph(const OrtApi *api, Graph *graph) {
    for (size_t i = 0; i < graph->inputs.count; i++) free(graph->inputs.names[i]);
    for (size_t i = 0; i < graph->outputs.count; i++) free(graph->outputs.names[i]);
    api->ReleaseSession(graph->session);
}

char *pp_read_metadata(Context *context, const Graph *graph, const char *key) {
    OrtModelMetadata *metadata = NULL;
    char *value = NULL;
    CALL_ORT(context, SessionGetModelMetadata, graph->session, &metadata);
    CALL_ORT(context, ModelMetadataLookupCustomMetadataMap, metadata, get_allocator(context), key,
             &value);
    context->api->ReleaseModelMetadata(metadata);
    return take_ort_string(context, value);
}

OrtValue *pp_find_output(const Graph *graph, const TensorList *outputs, const char *name) {
    for (size_t i = 0; i < graph->outputs.count; i++) {
        if (strcmp(graph->outputs.names[i], name) == 0) return outputs->values[i];
    }
    return NULL;
}

void *pp_get_tensor_data(Context *context, OrtValue *tensor) {
    void *data = NULL;
    CALL_ORT(context, GetTensorMutableData, tensor, &data);
    return data;
}

OrtValue *pp_create_tensor(Context *context, ONNXTensorElementDataType type, const int64_t *shape,
                           size_t rank, const void *data, size_t byte_count) {
    OrtValue *tensor = NULL;
    CALL_ORT(context, CreateTensorAsOrtValue, get_allocator(context), shape, rank, type, &tensor);
    void *tensor_data = pp_get_tensor_data(context, tensor);
    if (pp_is_ok(context) && byte_count > 0) memcpy(tensor_data, data, byte_count);
    return tensor;
}

TensorList pp_run_graph(Context *context, const Graph *graph, const TensorList *inputs) {
    TensorList outputs = {0};
    CALL_ORT(context, Run, graph->session, NULL, (const char *const *)graph->inputs.names,
             (const OrtValue *const *)inputs->values, graph->inputs.count,
             (const char *const *)graph->outputs.names, graph->outputs.count, outputs.values);
    return outputs;
}

void pp_release_tensors(Context *context, TensorList *tensors) {
    for (size_t i = 0; i < MAX_GRAPH_TENSORS; i++) context->api->ReleaseValue(tensors->values[i]);
    *tensors = (TensorList){0};
}
