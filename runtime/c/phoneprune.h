/* A reference host for an ort-mobile artifact, on ONNX Runtime's C API and zlib. Copy it freely. */
#ifndef PHONEPRUNE_H
#define PHONEPRUNE_H

#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

/** A loaded model: three ONNX Runtime sessions and the vocabulary. */
typedef struct Phoneprune Phoneprune;

/** The contents of one file: `size` bytes at `data`. The caller owns the buffer. */
typedef struct { const void *data; size_t size; } PhonepruneBytes;

/** The artifact's encoder.ort, decoder.ort, voice.ort (the VAD) and tokens.bin. */
typedef struct { PhonepruneBytes encoder, decoder, voice, tokens; } PhonepruneFiles;

/** The first error of a call, NUL-terminated. It is empty after a successful call. */
typedef struct { char message[256]; } PhonepruneError;

/**
 * Load a model from memory.
 *
 * @param files    The artifact's files. They are copied, so the caller may free them on return.
 * @param threads  Intra-op threads of the encoder and the decoder; 0 lets ONNX Runtime choose.
 * @param error    Receives the error message. It must not be NULL.
 * @return A model that the caller releases with phoneprune_close(), or NULL if the ONNX Runtime
 *         library is too old, a file is corrupt or belongs to another artifact, or an allocation
 *         fails.
 */
Phoneprune *phoneprune_open(PhonepruneFiles files, int threads, PhonepruneError *error);

/**
 * Transcribe a recording of any length: VAD, segmentation into windows, and greedy decoding.
 *
 * Threads may share a model, if each passes its own `error`.
 *
 * @param model     A model from phoneprune_open().
 * @param samples   Mono PCM at 16 kHz, with full scale at 1. It is read during the call only.
 * @param count     The number of samples.
 * @param language  One of the artifact's language codes, such as "ko". If it is NULL, the language
 *                  is detected in the first window that holds speech.
 * @param error     Receives the error message. It must not be NULL.
 * @return NUL-terminated, valid UTF-8 that the caller releases with free(); it is empty if there is
 *         no speech. NULL if the model does not support `language`, or if inference or an
 *         allocation fails.
 */
char *phoneprune_transcribe(const Phoneprune *model, const float *samples, size_t count,
                            const char *language, PhonepruneError *error);

/**
 * Release a model. Texts that phoneprune_transcribe() returned stay valid.
 *
 * @param model  A model that no other thread is using, or NULL, which is ignored.
 */
void phoneprune_close(Phoneprune *model);

#ifdef __cplusplus
}
#endif
#endif
