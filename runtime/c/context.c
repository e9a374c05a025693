/* Record the first error of an API call. */
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "internal.h"

void pp_set_error(Context *context, const char *format, ...) {
    if (!pp_is_ok(context)) return;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(context->error->message, sizeof context->error->message, format, arguments);
    va_end(arguments);
}

void pp_check_status(Context *context, OrtStatus *status) {
    if (!status) return;
    pp_set_error(context, "ONNX Runtime: %s", context->api->GetErrorMessage(status));
    context->api->ReleaseStatus(status);
}

void *pp_allocate_zeroed(Context *context, size_t byte_count) {
    if (!pp_is_ok(context)) return NULL;
    void *buffer = calloc(byte_count + 1, 1);
    if (!buffer) pp_set_error(context, "out of memory: cannot allocate %zu bytes", byte_count + 1);
    return buffer;
}
