#include "libclient/exec/stream_writer.h"

void stream_open(struct stream_writer *writer, const struct gpu_kernel *kernel, void *stream)
{
    writer->kernel = kernel;
    writer->stream = stream;
    writer->result = ncclSuccess;
    writer->pending.count = 0;
}

ncclResult_t stream_flush(struct stream_writer *writer, void *event)
{
    if (writer->result == ncclSuccess && writer->pending.count)
        writer->result = gpu_stream_ops(writer->kernel, &writer->pending, writer->stream, event);
    writer->pending.count = 0;
    return writer->result;
}

static void stream_append(struct stream_writer *writer, struct stream_op op)
{
    if (writer->pending.count == STREAM_MAX_OPS)
        (void)stream_flush(writer, NULL);
    writer->pending.ops[writer->pending.count++] = op;
}

void stream_write(struct stream_writer *writer, uint64_t *word, uint64_t value)
{
    stream_append(writer, (struct stream_op){word, value, STREAM_WRITE, 0});
}

void stream_await(struct stream_writer *writer, uint64_t *word, uint64_t value)
{
    stream_append(writer, (struct stream_op){word, value, STREAM_WAIT, 0});
}

void stream_copy(struct stream_writer *writer, void *to, const void *from, size_t bytes)
{
    if (bytes && to != from && stream_flush(writer, NULL) == ncclSuccess)
        writer->result = gpu_stream_copy(to, from, bytes, writer->stream);
}
