/* The public API, which phoneprune.h documents. */
#include <stdlib.h>
#include <string.h>

#include "internal.h"

enum { MIN_ORT_API_VERSION = 20, VAD_THREAD_COUNT = 1 };

/* Return the integer in the decoder's metadata at `key`, or 0 if it is absent. */
static int64_t read_integer_metadata(Context *context, const Phoneprune *model, const char *key) {
    char *text = pp_read_metadata(context, &model->decoder, key);
    int64_t value = text ? strtol(text, NULL, 10) : 0;
    free(text);
    return value;
}

static void read_decoder_metadata(Context *context, Phoneprune *model) {
    model->languages = pp_read_metadata(context, &model->decoder, "languages");
    if (!model->languages) {
        pp_set_error(context, "files.decoder has no 'languages' metadata: pass the decoder.ort of "
                              "an ort-mobile artifact");
    }
    model->eot_token = read_integer_metadata(context, model, "end");
    model->no_speech_token = read_integer_metadata(context, model, "no_speech");
    int64_t max_tokens = read_integer_metadata(context, model, "max_tokens");
    model->max_tokens = PP_MIN(max_tokens, MAX_TOKENS);
}

Phoneprune *phoneprune_open(PhonepruneFiles files, int threads, PhonepruneError *error) {
    *error = (PhonepruneError){0};
    Context context = {.api = OrtGetApiBase()->GetApi(MIN_ORT_API_VERSION), .error = error};
    if (!context.api) {
        pp_set_error(&context, "ONNX Runtime %s is too old: API version %d is required",
                     OrtGetApiBase()->GetVersionString(), MIN_ORT_API_VERSION);
    }
    Phoneprune *model = pp_allocate_zeroed(&context, sizeof *model);
    if (!model) return NULL;
    model->api = context.api;
    CALL_ORT(&context, CreateEnv, ORT_LOGGING_LEVEL_ERROR, "phoneprune", &model->env);
    CALL_ORT(&context, DisableTelemetryEvents, model->env);
    pp_load_graph(&context, model->env, files.decoder, threads, &model->decoder);
    pp_load_graph(&context, model->env, files.encoder, threads, &model->encoder);
    pp_load_graph(&context, model->env, files.voice, VAD_THREAD_COUNT, &model->vad);
    read_decoder_metadata(&context, model);
    int64_t token_count = read_integer_metadata(&context, model, "token_count");
    pp_load_vocabulary(&context, files.tokens, token_count, &model->vocabulary);
    if (!pp_is_ok(&context)) {
        phoneprune_close(model);
        return NULL;
    }
    return model;
}

char *phoneprune_transcribe(const Phoneprune *model, const float *samples, size_t count,
                            const char *language, PhonepruneError *error) {
    *error = (PhonepruneError){0};
    Context context = {.api = model->api, .error = error};
    TokenList sot_sequence = {0}; /* empty until the language is known */
    if (language) sot_sequence = pp_read_sot_sequence(&context, model, language, strlen(language));

    float *speech_probs = pp_compute_speech_probs(&context, &model->vad, samples, count);
    VadSegmenter segmenter = {
        .samples = samples,
        .sample_count = count,
        .speech_probs = speech_probs,
    };
    Transcript transcript = {.text = pp_allocate_zeroed(&context, 0)};
    Window window;
    while (pp_is_ok(&context) && pp_find_next_window(&segmenter, &window)) {
        TokenList tokens = pp_decode_with_fallback(&context, model, &window, &sot_sequence);
        pp_append_tokens(&context, &model->vocabulary, &tokens, &transcript);
    }
    free(speech_probs);
    if (!pp_is_ok(&context)) {
        free(transcript.text);
        return NULL;
    }
    return transcript.text;
}

void phoneprune_close(Phoneprune *model) {
    if (!model) return;
    pp_release_graph(model->api, &model->encoder);
    pp_release_graph(model->api, &model->decoder);
    pp_release_graph(model->api, &model->vad);
    model->api->ReleaseEnv(model->env);
    pp_release_vocabulary(&model->vocabulary);
    free(model->languages);
    free(model);
}
