/* Compute the speech probability of each 32 ms frame with Silero VAD. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "internal.h"

enum {
    CONTEXT_SAMPLES = 64, /* each frame is preceded by the end of the previous one */
    INPUT_SAMPLES = CONTEXT_SAMPLES + VAD_FRAME_SAMPLES,
    LSTM_STATE_SIZE = 128,
    BATCH_FRAMES = 128, /* frames per run, which bounds the graph's memory */
};
enum { OUTPUT_SPEECH, OUTPUT_NEXT_HIDDEN, OUTPUT_NEXT_CELL };

/* Automatic gain control: the VAD would miss quiet speech, so it is amplified to TARGET_PEAK. */
static const float TARGET_PEAK = 0.1f;
static const float MIN_ENVELOPE = 0.001f;     /* limits the gain to 100 */
static const float ENVELOPE_DECAY = 0.99266f; /* per frame: 2 dB per second */

typedef struct {
    float hidden[LSTM_STATE_SIZE];
    float cell[LSTM_STATE_SIZE];
} LstmState;

float pp_compute_peak(const float *values, size_t count) {
    float peak = 0;
    for (size_t i = 0; i < count; i++) peak = fmaxf(peak, fabsf(values[i]));
    return peak;
}

/* Copy `frame` and its left context to `input`, with zeros outside the recording. */
static void copy_frame(const float *samples, size_t sample_count, size_t frame, float *input) {
    for (size_t i = 0; i < INPUT_SAMPLES; i++) {
        size_t padded_index = frame * VAD_FRAME_SAMPLES + i;
        bool is_inside =
            padded_index >= CONTEXT_SAMPLES && padded_index - CONTEXT_SAMPLES < sample_count;
        input[i] = is_inside ? samples[padded_index - CONTEXT_SAMPLES] : 0;
    }
}

/* Update the peak `envelope` with one frame, and amplify that frame in place. */
static void apply_gain(float *input, float *envelope) {
    float peak = fminf(pp_compute_peak(input, INPUT_SAMPLES), TARGET_PEAK);
    *envelope = fmaxf(fmaxf(*envelope * ENVELOPE_DECAY, MIN_ENVELOPE), peak);
    for (size_t i = 0; i < INPUT_SAMPLES; i++) input[i] *= TARGET_PEAK / *envelope;
}

static void copy_tensor_data(Context *context, OrtValue *tensor, void *buffer, size_t byte_count) {
    const void *data = pp_get_tensor_data(context, tensor);
    if (pp_is_ok(context)) memcpy(buffer, data, byte_count);
}

/* Write the probabilities of `frame_count` frames to `speech_probs`, and advance `state`. */
static void run_vad(Context *context, const Graph *vad, const float *batch, size_t frame_count,
                    LstmState *state, float *speech_probs) {
    const ONNXTensorElementDataType type = ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT;
    const int64_t batch_shape[] = {(int64_t)frame_count, INPUT_SAMPLES};
    const int64_t state_shape[] = {1, 1, LSTM_STATE_SIZE};
    const size_t batch_bytes = frame_count * INPUT_SAMPLES * sizeof *batch;
    const size_t state_bytes = sizeof state->hidden;
    TensorList inputs = {{
        pp_create_tensor(context, type, batch_shape, 2, batch, batch_bytes),
        pp_create_tensor(context, type, state_shape, 3, state->hidden, state_bytes),
        pp_create_tensor(context, type, state_shape, 3, state->cell, state_bytes),
    }};
    TensorList outputs = pp_run_graph(context, vad, &inputs);
    copy_tensor_data(context, outputs.values[OUTPUT_SPEECH], speech_probs,
                     frame_count * sizeof *speech_probs);
    copy_tensor_data(context, outputs.values[OUTPUT_NEXT_HIDDEN], state->hidden, state_bytes);
    copy_tensor_data(context, outputs.values[OUTPUT_NEXT_CELL], state->cell, state_bytes);
    pp_release_tensors(context, &inputs);
    pp_release_tensors(context, &outputs);
}

float *pp_compute_speech_probs(Context *context, const Graph *vad, const float *samples,
                               size_t sample_count) {
    size_t frame_count = pp_count_vad_frames(sample_count);
    float *speech_probs = pp_allocate_zeroed(context, frame_count * sizeof *speech_probs);
    float *batch = pp_allocate_zeroed(context, BATCH_FRAMES * INPUT_SAMPLES * sizeof *batch);
    LstmState state = {0};
    float envelope = 0;
    for (size_t start = 0; pp_is_ok(context) && start < frame_count; start += BATCH_FRAMES) {
        size_t batch_size = PP_MIN((size_t)BATCH_FRAMES, frame_count - start);
        for (size_t i = 0; i < batch_size; i++) {
            float *input = batch + i * INPUT_SAMPLES;
            copy_frame(samples, sample_count, start + i, input);
            apply_gain(input, &envelope);
        }
        run_vad(context, vad, batch, batch_size, &state, speech_probs + start);
    }
    free(batch);
    return speech_probs;
}
