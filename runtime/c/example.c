/* example ARTIFACT SAMPLES [LANGUAGE]: transcribe a file of raw float32 mono PCM at 16 kHz. */
#define _POSIX_C_SOURCE 200112L
#include <stdio.h>
#include <stdlib.h>

#include "phoneprune.h"

enum { THREAD_COUNT = 2, MAX_PATH_BYTES = 4096, EXIT_USAGE = 2 };

static _Noreturn void exit_with_errno(const char *path) {
    perror(path);
    exit(EXIT_FAILURE);
}

/* Return the contents of `path`, for the caller to free. Exit if it cannot be read. */
static PhonepruneBytes read_file(const char *path) {
    FILE *file = fopen(path, "rb");
    if (!file || fseek(file, 0, SEEK_END) != 0) exit_with_errno(path);
    long end_offset = ftell(file);
    if (end_offset < 0 || fseek(file, 0, SEEK_SET) != 0) exit_with_errno(path);
    size_t size = (size_t)end_offset;
    void *data = malloc(size + 1); /* malloc(0) may return NULL */
    if (!data || fread(data, 1, size, file) != size) exit_with_errno(path);
    fclose(file);
    return (PhonepruneBytes){.data = data, .size = size};
}

static PhonepruneBytes read_artifact_file(const char *directory, const char *name) {
    char path[MAX_PATH_BYTES];
    snprintf(path, sizeof path, "%s/%s", directory, name);
    return read_file(path);
}

static Phoneprune *load_model(const char *directory, PhonepruneError *error) {
    PhonepruneFiles files = {
        .encoder = read_artifact_file(directory, "encoder.ort"),
        .decoder = read_artifact_file(directory, "decoder.ort"),
        .voice = read_artifact_file(directory, "voice.ort"),
        .tokens = read_artifact_file(directory, "tokens.bin"),
    };
    Phoneprune *model = phoneprune_open(files, THREAD_COUNT, error);
    free((void *)files.encoder.data);
    free((void *)files.decoder.data);
    free((void *)files.voice.data);
    free((void *)files.tokens.data);
    return model;
}

int main(int argc, char **argv) {
    if (argc < 3) {
        fputs("usage: example ARTIFACT SAMPLES [LANGUAGE]\n", stderr);
        return EXIT_USAGE;
    }
    setenv("ORT_DISABLE_TELEMETRY", "1", 1);
    const char *language = argc > 3 ? argv[3] : NULL;
    PhonepruneBytes audio = read_file(argv[2]);
    size_t sample_count = audio.size / sizeof(float);

    PhonepruneError error;
    Phoneprune *model = load_model(argv[1], &error);
    char *text = NULL;
    if (model) text = phoneprune_transcribe(model, audio.data, sample_count, language, &error);
    int exit_status = text ? EXIT_SUCCESS : EXIT_FAILURE;
    if (text) {
        puts(text);
    } else {
        fprintf(stderr, "error: %s\n", error.message);
    }
    free(text);
    free((void *)audio.data);
    phoneprune_close(model);
    return exit_status;
}
