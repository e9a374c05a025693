/* Decode one window: language detection, greedy search, the no-speech rule, and the fallback for
   repetition loops. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "internal.h"

enum {
    LANGUAGE_TOKEN_INDEX = 1, /* in a multilingual start-of-transcript sequence */
    MAX_METADATA_KEY_BYTES = 32,
    BASE_TOKEN_BUDGET = 32, /* a window may have this many tokens, plus one per encoder frame */
    /* A repetition loop is a phrase of at most MAX_REPETITION_PERIOD tokens that occurs at least
       MIN_REPETITION_COUNT times in a row, over at least MIN_REPETITION_TOKENS tokens. */
    MAX_REPETITION_PERIOD = 48,
    MIN_REPETITION_COUNT = 3,
    MIN_REPETITION_TOKENS = 24,
};

/* Whisper's own thresholds. */
static const float LOGPROB_THRESHOLD = -1.0f;
static const float NO_SPEECH_THRESHOLD = 0.6f;
/* Stricter no-speech thresholds, because a single word often exceeds Whisper's. */
static const float LIKELY_NO_SPEECH_THRESHOLD = 0.8f;
static const float CERTAIN_NO_SPEECH_THRESHOLD = 0.9f;
/* Thresholds of a window's maximum VAD probability. */
static const float LIKELY_SPEECH_THRESHOLD = 0.9f;
static const float CERTAIN_SPEECH_THRESHOLD = 0.99f;

typedef enum { FINISH_EOT, FINISH_LENGTH, FINISH_REPETITION } FinishReason;

typedef struct {
    TokenList tokens; /* without the start-of-transcript sequence and the end-of-text token */
    float avg_logprob;
    float no_speech_prob;
    FinishReason finish_reason;
} Hypothesis;

typedef struct {
    bool full_window;
    bool stop_on_repetition;
} DecodingOptions;

static const DecodingOptions DEFAULT_OPTIONS = {.full_window = false, .stop_on_repetition = true};
/* Speakers do repeat words, so only the token budget stops the fallback. */
static const DecodingOptions FALLBACK_OPTIONS = {.full_window = true, .stop_on_repetition = false};

TokenList pp_read_sot_sequence(Context *context, const Phoneprune *model, const char *language,
                               size_t length) {
    char key[MAX_METADATA_KEY_BYTES];
    snprintf(key, sizeof key, "opening.%.*s", (int)length, language);
    char *value = pp_read_metadata(context, &model->decoder, key); /* comma-separated ids */
    TokenList sot_sequence = {0};
    for (char *cursor = value; cursor && *cursor && sot_sequence.count < MAX_TOKENS;) {
        sot_sequence.ids[sot_sequence.count++] = strtol(cursor, &cursor, 10);
        if (*cursor == ',') cursor++;
    }
    free(value);
    if (sot_sequence.count == 0) {
        pp_set_error(context, "unsupported language '%.*s': the model supports %s", (int)length,
                     language, model->languages);
    }
    return sot_sequence;
}

/* Return the start-of-transcript sequence of the model's most probable language. */
static TokenList detect_language(Context *context, const Phoneprune *model,
                                 const CrossAttentionCache *cross_attention_cache) {
    const char *code = model->languages;
    TokenList best = pp_read_sot_sequence(context, model, code, strcspn(code, ","));
    const char *separator = strchr(code, ',');
    if (!separator) return best;

    DecoderState state = {.cross_attention_cache = cross_attention_cache};
    const int64_t sot_token = best.ids[0];
    const float *language_scores = pp_run_step(context, model, &state, &sot_token, 1);
    for (; pp_is_ok(context) && separator; separator = strchr(code, ',')) {
        code = separator + 1;
        TokenList candidate = pp_read_sot_sequence(context, model, code, strcspn(code, ","));
        float score = language_scores[candidate.ids[LANGUAGE_TOKEN_INDEX]];
        if (score > language_scores[best.ids[LANGUAGE_TOKEN_INDEX]]) best = candidate;
    }
    pp_release_decoder_state(context, &state);
    return best;
}

/* Return the period of the repetition loop at the end of `tokens`, or 0 if there is none. */
static size_t find_repetition_period(const TokenList *tokens) {
    for (size_t period = 1; period <= MAX_REPETITION_PERIOD; period++) {
        size_t suffix_length = MIN_REPETITION_COUNT * period;
        if (suffix_length < MIN_REPETITION_TOKENS) suffix_length = MIN_REPETITION_TOKENS;
        if (suffix_length > tokens->count) break;
        const int64_t *suffix = tokens->ids + tokens->count - suffix_length;
        size_t compared_bytes = (suffix_length - period) * sizeof *suffix;
        if (memcmp(suffix, suffix + period, compared_bytes) == 0) return period;
    }
    return 0;
}

/* Remove a repetition loop from the end of `tokens`, except for the phrase's first occurrence. */
static void truncate_repetition(TokenList *tokens) {
    size_t period = find_repetition_period(tokens);
    if (period == 0) return;
    while (tokens->count > period &&
           tokens->ids[tokens->count - 1] == tokens->ids[tokens->count - 1 - period]) {
        tokens->count--;
    }
}

static size_t find_argmax(const float *values, size_t count) {
    size_t best_index = 0;
    for (size_t i = 1; i < count; i++) {
        if (values[i] > values[best_index]) best_index = i;
    }
    return best_index;
}

static Hypothesis run_greedy_search(Context *context, const Phoneprune *model, DecoderState *state,
                                    const TokenList *sot_sequence, size_t token_budget,
                                    bool stop_on_repetition) {
    const size_t vocabulary_size = model->vocabulary.token_count;
    Hypothesis hypothesis = {0};
    TokenList *tokens = &hypothesis.tokens;

    /* Prefill. The first position gives the no-speech probability, and the last the first token. */
    const float *logprobs =
        pp_run_step(context, model, state, sot_sequence->ids, sot_sequence->count);
    if (!pp_is_ok(context)) return hypothesis;
    if (model->no_speech_token >= 0) {
        hypothesis.no_speech_prob = expf(logprobs[model->no_speech_token]);
    }
    logprobs += (sot_sequence->count - 1) * vocabulary_size;

    float sum_logprob = 0;
    while (pp_is_ok(context)) {
        int64_t token = (int64_t)find_argmax(logprobs, vocabulary_size);
        sum_logprob += logprobs[token];
        hypothesis.avg_logprob = sum_logprob / (tokens->count + 1);
        if (token == model->eot_token) {
            hypothesis.finish_reason = FINISH_EOT;
            break;
        }
        tokens->ids[tokens->count++] = token;
        if (tokens->count >= token_budget) {
            hypothesis.finish_reason = FINISH_LENGTH;
            break;
        }
        if (stop_on_repetition && find_repetition_period(tokens) > 0) {
            hypothesis.finish_reason = FINISH_REPETITION;
            break;
        }
        logprobs = pp_run_step(context, model, state, &token, 1);
    }
    return hypothesis;
}

/* Encode and decode `window`. An empty `sot_sequence` is replaced by the detected language's. */
static Hypothesis decode_window(Context *context, const Phoneprune *model, const Window *window,
                                TokenList *sot_sequence, DecodingOptions options) {
    CrossAttentionCache cache = pp_run_encoder(context, model, window, options.full_window);
    if (sot_sequence->count == 0) *sot_sequence = detect_language(context, model, &cache);
    size_t token_budget =
        PP_MIN((size_t)model->max_tokens - sot_sequence->count,
               BASE_TOKEN_BUDGET + window->sample_count / SAMPLES_PER_ENCODER_FRAME);
    DecoderState state = {.cross_attention_cache = &cache};
    Hypothesis hypothesis = run_greedy_search(context, model, &state, sot_sequence, token_budget,
                                              options.stop_on_repetition);
    pp_release_decoder_state(context, &state);
    pp_release_tensors(context, &cache);
    return hypothesis;
}

/* Return whether the window holds no speech. The higher its VAD probability, the higher Whisper's
   no-speech probability has to be. */
static bool is_hallucination(const Hypothesis *hypothesis, const Window *window) {
    float no_speech_prob = hypothesis->no_speech_prob;
    bool is_low_confidence =
        hypothesis->avg_logprob < LOGPROB_THRESHOLD || hypothesis->finish_reason != FINISH_EOT;
    if (window->max_speech_prob >= CERTAIN_SPEECH_THRESHOLD) {
        return no_speech_prob > CERTAIN_NO_SPEECH_THRESHOLD && is_low_confidence;
    }
    if (window->max_speech_prob >= LIKELY_SPEECH_THRESHOLD) {
        float threshold = is_low_confidence ? NO_SPEECH_THRESHOLD : LIKELY_NO_SPEECH_THRESHOLD;
        return no_speech_prob > threshold;
    }
    return no_speech_prob > NO_SPEECH_THRESHOLD || is_low_confidence;
}

TokenList pp_decode_with_fallback(Context *context, const Phoneprune *model, const Window *window,
                                  TokenList *sot_sequence) {
    TokenList window_sot_sequence = *sot_sequence;
    Hypothesis hypothesis =
        decode_window(context, model, window, &window_sot_sequence, DEFAULT_OPTIONS);
    if (is_hallucination(&hypothesis, window)) return (TokenList){0};
    *sot_sequence = window_sot_sequence;
    if (hypothesis.finish_reason != FINISH_EOT) {
        hypothesis = decode_window(context, model, window, sot_sequence, FALLBACK_OPTIONS);
    }
    if (hypothesis.finish_reason != FINISH_EOT) truncate_repetition(&hypothesis.tokens);
    return hypothesis.tokens;
}
