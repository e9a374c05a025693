/* Run the encoder, and run the decoder step by step with a KV cache. */
#include <stdio.h>
#include <string.h>

#include "internal.h"

/* The axes of a KV cache tensor. */
enum { AXIS_BATCH, AXIS_HEADS, AXIS_LENGTH, AXIS_HEAD_SIZE, KV_CACHE_RANK };
enum { MAX_TENSOR_NAME_BYTES = 64 };

static const char PAST_PREFIX[] = "past_";

CrossAttentionCache pp_run_encoder(Context *context, const Phoneprune *model, const Window *window,
                                   bool full_window) {
    const int64_t shape[] = {(int64_t)window->sample_count};
    TensorList inputs = {{
        pp_create_tensor(context, ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT, shape, 1, window->samples,
                         window->sample_count * sizeof *window->samples),
        pp_create_tensor(context, ONNX_TENSOR_ELEMENT_DATA_TYPE_BOOL, NULL, 0, &full_window,
                         sizeof full_window),
    }};
    CrossAttentionCache cache = pp_run_graph(context, &model->encoder, &inputs);
    pp_release_tensors(context, &inputs);
    return cache;
}

static OrtValue *create_int64_tensor(Context *context, const int64_t *shape, size_t rank,
                                     const int64_t *values, size_t value_count) {
    return pp_create_tensor(context, ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64, shape, rank, values,
                            value_count * sizeof *values);
}

/* Return a tensor of length 0 for the decoder's KV cache input at `input_index`. */
static OrtValue *create_empty_kv_cache(Context *context, const Graph *decoder, size_t input_index) {
    OrtTypeInfo *type_info = NULL;
    const OrtTensorTypeAndShapeInfo *tensor_info = NULL;
    int64_t shape[KV_CACHE_RANK] = {0};
    CALL_ORT(context, SessionGetInputTypeInfo, decoder->session, input_index, &type_info);
    CALL_ORT(context, CastTypeInfoToTensorInfo, type_info, &tensor_info);
    CALL_ORT(context, GetDimensions, tensor_info, shape, KV_CACHE_RANK);
    context->api->ReleaseTypeInfo(type_info);
    shape[AXIS_BATCH] = 1;
    shape[AXIS_LENGTH] = 0;
    return pp_create_tensor(context, ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT, shape, KV_CACHE_RANK,
                            NULL, 0);
}

/* Return the last step's `present_*` output that corresponds to the input `past_name`. */
static OrtValue *find_kv_cache(const Graph *decoder, const DecoderState *state,
                               const char *past_name) {
    char present_name[MAX_TENSOR_NAME_BYTES];
    snprintf(present_name, sizeof present_name, "present_%s", past_name + strlen(PAST_PREFIX));
    return pp_find_output(decoder, &state->outputs, present_name);
}

const float *pp_run_step(Context *context, const Phoneprune *model, DecoderState *state,
                         const int64_t *tokens, size_t token_count) {
    const Graph *decoder = &model->decoder;
    const int64_t tokens_shape[] = {1, (int64_t)token_count};
    const int64_t skip_shape[] = {1};
    const int64_t skip = 0; /* compute log probabilities at every position */
    TensorList inputs = {0};
    TensorList owned_inputs = {0}; /* those created here; the others are borrowed from `state` */
    for (size_t i = 0; i < decoder->inputs.count; i++) {
        const char *name = decoder->inputs.names[i];
        if (strcmp(name, "tokens") == 0) {
            owned_inputs.values[i] =
                create_int64_tensor(context, tokens_shape, 2, tokens, token_count);
        } else if (strcmp(name, "offset") == 0) {
            owned_inputs.values[i] = create_int64_tensor(context, NULL, 0, &state->offset, 1);
        } else if (strcmp(name, "skip") == 0) {
            owned_inputs.values[i] = create_int64_tensor(context, skip_shape, 1, &skip, 1);
        } else if (strncmp(name, PAST_PREFIX, strlen(PAST_PREFIX)) != 0) {
            inputs.values[i] = pp_find_output(&model->encoder, state->cross_attention_cache, name);
        } else if (state->offset > 0) {
            inputs.values[i] = find_kv_cache(decoder, state, name);
        } else {
            owned_inputs.values[i] = create_empty_kv_cache(context, decoder, i);
        }
        if (owned_inputs.values[i]) inputs.values[i] = owned_inputs.values[i];
    }
    TensorList outputs = pp_run_graph(context, decoder, &inputs);
    pp_release_tensors(context, &owned_inputs);
    pp_release_tensors(context, &state->outputs);
    state->outputs = outputs;
    state->offset += (int64_t)token_count;
    return pp_get_tensor_data(context, pp_find_output(decoder, &state->outputs, "logits"));
}

void pp_release_decoder_state(Context *context, DecoderState *state) {
    pp_release_tensors(context, &state->outputs);
}
