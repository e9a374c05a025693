/* Declarations that the host's source files share. Applications include phoneprune.h only. */
#ifndef PHONEPRUNE_INTERNAL_H
#define PHONEPRUNE_INTERNAL_H

#include <stdbool.h>
#include <stdint.h>

#include <onnxruntime_c_api.h>

#include "phoneprune.h"

enum {
    SAMPLE_RATE = 16000,
    SAMPLES_PER_ENCODER_FRAME = 320, /* 20 ms */
    VAD_FRAME_SAMPLES = 512,         /* 32 ms */
    MAX_GRAPH_TENSORS = 160,         /* a graph has fewer inputs than this, and fewer outputs */
    MAX_TOKENS = 448,                /* Whisper's decoder context */
};

#define PP_MIN(a, b) ((a) < (b) ? (a) : (b))

/* context.c: error handling */

/* The state of one API call. Its first error is sticky: every later step is skipped, so only
   cleanup code and code that dereferences a result need to check pp_is_ok(). */
typedef struct {
    const OrtApi *api;
    PhonepruneError *error;
} Context;

static inline bool pp_is_ok(const Context *context) { return context->error->message[0] == '\0'; }

/* Record a printf-style error message, unless an earlier error is recorded. */
void pp_set_error(Context *context, const char *format, ...);
/* Record `status` as an error and release it, unless it is NULL. */
void pp_check_status(Context *context, OrtStatus *status);
/* Return `byte_count` zeroed bytes and a terminating NUL, for the caller to free. */
void *pp_allocate_zeroed(Context *context, size_t byte_count);

/* Call a function of OrtApi and record its status, unless an earlier step failed. */
#define CALL_ORT(context, function, ...) \
    (pp_is_ok(context) ? pp_check_status(context, (context)->api->function(__VA_ARGS__)) : (void)0)

/* graph.c: ONNX Runtime sessions and tensors */

typedef struct {
    size_t count;
    char *names[MAX_GRAPH_TENSORS];
} NameList;

typedef struct {
    OrtSession *session;
    NameList inputs, outputs;
} Graph;

/* Tensors in the order of a graph's inputs or outputs. Unused entries are NULL. */
typedef struct {
    OrtValue *values[MAX_GRAPH_TENSORS];
} TensorList;

void pp_load_graph(Context *context, OrtEnv *env, PhonepruneBytes file, int thread_count,
                   Graph *graph);
void pp_release_graph(const OrtApi *api, Graph *graph);
/* Return the metadata value of `key` for the caller to free, or NULL if it is absent. */
char *pp_read_metadata(Context *context, const Graph *graph, const char *key);
/* Return the output called `name`, which `outputs` still owns, or NULL if `graph` has none. */
OrtValue *pp_find_output(const Graph *graph, const TensorList *outputs, const char *name);
/* Return a new tensor that holds a copy of `data`. */
OrtValue *pp_create_tensor(Context *context, ONNXTensorElementDataType type, const int64_t *shape,
                           size_t rank, const void *data, size_t byte_count);
void *pp_get_tensor_data(Context *context, OrtValue *tensor);
/* Return the graph's outputs, for the caller to release. */
TensorList pp_run_graph(Context *context, const Graph *graph, const TensorList *inputs);
void pp_release_tensors(Context *context, TensorList *tensors);

/* vad.c: voice activity detection */

static inline size_t pp_count_vad_frames(size_t sample_count) {
    return (sample_count + VAD_FRAME_SAMPLES - 1) / VAD_FRAME_SAMPLES;
}

/* Return the maximum absolute value, or 0 if `count` is 0. */
float pp_compute_peak(const float *values, size_t count);
/* Return the speech probability of each VAD frame, for the caller to free. */
float *pp_compute_speech_probs(Context *context, const Graph *vad, const float *samples,
                               size_t sample_count);

/* segmentation.c: windows of at most 30 s */

typedef struct {
    const float *samples; /* points into the recording */
    size_t sample_count;
    float max_speech_prob;
} Window;

/* An iterator over a recording's windows. It borrows both arrays. */
typedef struct {
    const float *samples;
    size_t sample_count;
    const float *speech_probs;
    size_t next_frame; /* the VAD frame at which the previous window ended; 0 at first */
} VadSegmenter;

/* Store the next window in `window` and return true, or return false if there is none. */
bool pp_find_next_window(VadSegmenter *segmenter, Window *window);

/* vocabulary.c: tokens.bin and detokenization */

typedef struct {
    int64_t ids[MAX_TOKENS];
    size_t count;
} TokenList;

typedef struct {
    size_t token_count;
    uint8_t *bytes;  /* tokens.bin, inflated */
    size_t *offsets; /* token i is bytes[offsets[i]] up to bytes[offsets[i + 1]] */
} Vocabulary;

typedef struct {
    char *text; /* NUL-terminated UTF-8 */
    size_t length;
} Transcript;

void pp_load_vocabulary(Context *context, PhonepruneBytes file, int64_t expected_token_count,
                        Vocabulary *vocabulary);
void pp_release_vocabulary(Vocabulary *vocabulary);
/* Append the text of `tokens`, without invalid UTF-8, NULs or the transcript's leading spaces. */
void pp_append_tokens(Context *context, const Vocabulary *vocabulary, const TokenList *tokens,
                      Transcript *transcript);

/* inference.c: the encoder, and the decoder with its KV cache */

struct Phoneprune {
    const OrtApi *api;
    OrtEnv *env;
    Graph encoder, decoder, vad;
    Vocabulary vocabulary;
    int64_t eot_token;
    int64_t no_speech_token; /* -1 if the model has none */
    int64_t max_tokens;
    char *languages; /* comma-separated codes, such as "en,ko" */
};

/* The encoder's outputs: each decoder layer's cross-attention keys and values, and `key_bias`. */
typedef TensorList CrossAttentionCache;

/* One sequence being decoded. Set `cross_attention_cache`, and zero the other fields. */
typedef struct {
    const CrossAttentionCache *cross_attention_cache;
    TensorList outputs; /* of the last step: the log probabilities and the KV cache */
    int64_t offset;     /* the number of tokens in the KV cache */
} DecoderState;

/* Encode `window`. `full_window` disables padding compression. The caller releases the result. */
CrossAttentionCache pp_run_encoder(Context *context, const Phoneprune *model, const Window *window,
                                   bool full_window);
/* Append `tokens` to the KV cache, and return the log probabilities that follow each of them as
   [token_count, vocabulary size]. They are valid until the next step or the release of `state`. */
const float *pp_run_step(Context *context, const Phoneprune *model, DecoderState *state,
                         const int64_t *tokens, size_t token_count);
void pp_release_decoder_state(Context *context, DecoderState *state);

/* decoding.c: language detection, greedy search and fallback */

/* Return the start-of-transcript sequence of the language code in the first `length` bytes. */
TokenList pp_read_sot_sequence(Context *context, const Phoneprune *model, const char *language,
                               size_t length);
/* Return the text tokens of `window`, or none if it holds no speech. If `sot_sequence` is empty,
   detect the language, and store its sequence there if the window holds speech. */
TokenList pp_decode_with_fallback(Context *context, const Phoneprune *model, const Window *window,
                                  TokenList *sot_sequence);

#endif
