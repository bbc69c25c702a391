"""The HTTP port: plain JSON, KServe's REST protocol and OpenAI's API."""
