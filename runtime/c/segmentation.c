/* Split a recording at its pauses into windows of at most 30 s, as docs/artifact.md specifies.
   A frame in this file is a VAD frame. */
#include <math.h>
#include <stdlib.h>

#include "internal.h"

enum {
    MAX_WINDOW_SAMPLES = 30 * SAMPLE_RATE,
    SPEECH_PAD_FRAMES = 31, /* 1 s, kept before and after speech */
    MAX_PAUSE_FRAMES = 62,  /* 2 s: a longer pause ends the window */
    /* A window that would be too long is split between its 15th and 28th second. */
    MIN_SPLIT_FRAME = 468,
    MAX_SPLIT_FRAME = 875,
    /* The smoothing kernel is longer than a stop closure, so a split falls between words. */
    SMOOTHING_RADIUS_FRAMES = 10,
};

static const float SPEECH_THRESHOLD = 0.3f;
static const float MIN_AUDIBLE_PEAK = 1e-4f; /* -80 dBFS */
static const float ENERGY_EPSILON = 1e-9f;

static float compute_frame_energy(const float *frame_samples) {
    float sum_of_squares = 0;
    for (int i = 0; i < VAD_FRAME_SAMPLES; i++) {
        sum_of_squares += frame_samples[i] * frame_samples[i];
    }
    return sqrtf(sum_of_squares);
}

/* Return the center of the longest and quietest pause: the frame that minimizes speech probability
   plus relative energy under a triangular kernel. Both arrays begin at the window's start. */
static size_t find_split_frame(const float *samples, const float *speech_probs) {
    float energies[MAX_SPLIT_FRAME] = {0};
    float mean_energy = ENERGY_EPSILON;
    for (int frame = MIN_SPLIT_FRAME; frame < MAX_SPLIT_FRAME; frame++) {
        energies[frame] = compute_frame_energy(samples + frame * VAD_FRAME_SAMPLES);
        mean_energy += energies[frame] / (MAX_SPLIT_FRAME - MIN_SPLIT_FRAME);
    }
    const int radius = SMOOTHING_RADIUS_FRAMES;
    size_t split_frame = MIN_SPLIT_FRAME;
    float min_activity = INFINITY;
    for (int center = MIN_SPLIT_FRAME + radius; center < MAX_SPLIT_FRAME - radius; center++) {
        float activity = 0;
        for (int frame = center - radius; frame <= center + radius; frame++) {
            int weight = radius - abs(frame - center);
            activity += (speech_probs[frame] + energies[frame] / mean_energy) * weight;
        }
        if (activity < min_activity) {
            min_activity = activity;
            split_frame = center;
        }
    }
    return split_frame;
}

static bool is_speech(const VadSegmenter *segmenter, size_t frame) {
    return segmenter->speech_probs[frame] >= SPEECH_THRESHOLD;
}

static size_t count_samples(const VadSegmenter *segmenter, size_t start_frame, size_t end_frame) {
    size_t end_sample = PP_MIN(end_frame * VAD_FRAME_SAMPLES, segmenter->sample_count);
    return end_sample - start_frame * VAD_FRAME_SAMPLES;
}

/* Return the exclusive end of the window from `start_frame`, whose speech begins at `onset`. */
static size_t find_end_frame(const VadSegmenter *segmenter, size_t start_frame, size_t onset) {
    size_t frame_count = pp_count_vad_frames(segmenter->sample_count);
    size_t last_speech_frame = onset, end_frame = 0;
    for (size_t frame = onset; frame < frame_count; frame++) {
        if (frame - last_speech_frame > MAX_PAUSE_FRAMES) break;
        if (!is_speech(segmenter, frame)) continue;
        last_speech_frame = frame;
        end_frame = PP_MIN(frame + 1 + SPEECH_PAD_FRAMES, frame_count);
        if (count_samples(segmenter, start_frame, end_frame) > MAX_WINDOW_SAMPLES) {
            const float *samples = segmenter->samples + start_frame * VAD_FRAME_SAMPLES;
            return start_frame + find_split_frame(samples, segmenter->speech_probs + start_frame);
        }
    }
    return end_frame;
}

bool pp_find_next_window(VadSegmenter *segmenter, Window *window) {
    size_t frame_count = pp_count_vad_frames(segmenter->sample_count);
    for (;;) {
        size_t onset = segmenter->next_frame;
        while (onset < frame_count && !is_speech(segmenter, onset)) onset++;
        if (onset >= frame_count) return false;

        size_t pad_frames = PP_MIN(onset - segmenter->next_frame, (size_t)SPEECH_PAD_FRAMES);
        size_t start_frame = onset - pad_frames;
        size_t end_frame = find_end_frame(segmenter, start_frame, onset);
        segmenter->next_frame = end_frame;
        *window = (Window){
            .samples = segmenter->samples + start_frame * VAD_FRAME_SAMPLES,
            .sample_count = count_samples(segmenter, start_frame, end_frame),
            .max_speech_prob =
                pp_compute_peak(segmenter->speech_probs + start_frame, end_frame - start_frame),
        };
        if (pp_compute_peak(window->samples, window->sample_count) >= MIN_AUDIBLE_PEAK) return true;
    }
}
