/* Parse tokens.bin, and convert token ids to UTF-8 text. */
#include <stdlib.h>
#include <string.h>

#include <zlib.h>

#include "internal.h"

/* Inflated, tokens.bin holds the token count, each token's length, and then the tokens' bytes.
   The integers are little-endian. */
enum { COUNT_FIELD_BYTES = 4, LENGTH_FIELD_BYTES = 2, MAX_INFLATED_BYTES = 8 << 20 };

void pp_load_vocabulary(Context *context, PhonepruneBytes file, int64_t expected_token_count,
                        Vocabulary *vocabulary) {
    uLongf byte_count = MAX_INFLATED_BYTES;
    uint8_t *bytes = pp_allocate_zeroed(context, byte_count);
    if (!bytes) return;
    vocabulary->bytes = bytes;
    int zlib_status = uncompress(bytes, &byte_count, file.data, file.size);
    /* A count that fits in MAX_INFLATED_BYTES needs only its three low bytes. */
    size_t token_count = bytes[0] | bytes[1] << 8 | bytes[2] << 16;
    size_t header_bytes = COUNT_FIELD_BYTES + LENGTH_FIELD_BYTES * token_count;
    if (zlib_status != Z_OK || header_bytes > byte_count) {
        pp_set_error(context, "tokens.bin is corrupt: copy it again");
    }

    size_t *offsets = pp_allocate_zeroed(context, (token_count + 1) * sizeof *offsets);
    if (!offsets) return;
    vocabulary->offsets = offsets;
    vocabulary->token_count = token_count;
    offsets[0] = header_bytes;
    for (size_t i = 0; i < token_count; i++) {
        const uint8_t *length_field = bytes + COUNT_FIELD_BYTES + LENGTH_FIELD_BYTES * i;
        offsets[i + 1] = offsets[i] + (length_field[0] | length_field[1] << 8);
    }
    if (offsets[token_count] != byte_count) {
        pp_set_error(context, "tokens.bin is corrupt: copy it again");
    }
    if ((int64_t)token_count != expected_token_count) {
        pp_set_error(context, "tokens.bin has %zu tokens, but the decoder has %lld: copy both "
                     "from one artifact", token_count, (long long)expected_token_count);
    }
}

void pp_release_vocabulary(Vocabulary *vocabulary) {
    free(vocabulary->bytes);
    free(vocabulary->offsets);
}

/* Return the sequence length that a UTF-8 lead byte declares, or 0 if it is not a lead byte. */
static size_t get_declared_length(uint8_t lead) {
    if (lead < 0x80) return 1;
    if (lead < 0xC2) return 0;
    if (lead < 0xE0) return 2;
    if (lead < 0xF0) return 3;
    if (lead < 0xF5) return 4;
    return 0;
}

/* Return the length of the UTF-8 sequence at the NUL-terminated `bytes`, or 0 if it is invalid. */
static size_t get_sequence_length(const uint8_t *bytes) {
    uint8_t lead = bytes[0];
    size_t length = get_declared_length(lead);
    for (size_t i = 1; i < length; i++) {
        bool is_continuation = (bytes[i] & 0xC0) == 0x80;
        if (!is_continuation) return 0;
    }
    bool is_overlong = (lead == 0xE0 && bytes[1] < 0xA0) || (lead == 0xF0 && bytes[1] < 0x90);
    bool is_surrogate = lead == 0xED && bytes[1] > 0x9F;
    bool is_beyond_unicode = lead == 0xF4 && bytes[1] > 0x8F;
    return is_overlong || is_surrogate || is_beyond_unicode ? 0 : length;
}

/* Remove invalid UTF-8, NULs and leading spaces from the bytes in [start, end) of `text`, in place.
   Return the new length of `text`. */
static size_t sanitize_text(uint8_t *text, size_t start, size_t end) {
    size_t read_index = start, write_index = start;
    text[end] = '\0';
    while (read_index < end) {
        size_t length = get_sequence_length(text + read_index);
        bool is_leading_space = write_index == 0 && text[read_index] == ' ';
        if (length == 0 || text[read_index] == '\0' || is_leading_space) {
            read_index++;
            continue;
        }
        memmove(text + write_index, text + read_index, length);
        read_index += length;
        write_index += length;
    }
    text[write_index] = '\0';
    return write_index;
}

static size_t get_token_length(const Vocabulary *vocabulary, int64_t token) {
    return vocabulary->offsets[token + 1] - vocabulary->offsets[token];
}

void pp_append_tokens(Context *context, const Vocabulary *vocabulary, const TokenList *tokens,
                      Transcript *transcript) {
    size_t capacity = transcript->length + 1;
    for (size_t i = 0; i < tokens->count; i++) {
        capacity += get_token_length(vocabulary, tokens->ids[i]);
    }
    char *text = realloc(transcript->text, capacity);
    if (!text) {
        pp_set_error(context, "out of memory: cannot allocate %zu bytes", capacity);
        return;
    }
    /* Concatenate before validating: one Hangul syllable or kanji can span several tokens. */
    size_t end = transcript->length;
    for (size_t i = 0; i < tokens->count; i++) {
        int64_t token = tokens->ids[i];
        size_t length = get_token_length(vocabulary, token);
        memcpy(text + end, vocabulary->bytes + vocabulary->offsets[token], length);
        end += length;
    }
    transcript->text = text;
    transcript->length = sanitize_text((uint8_t *)text, transcript->length, end);
}
