"""The server of the `serve` command: the OpenAI audio API and Wyoming, on one `Transcriber`."""
